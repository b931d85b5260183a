"""The programs in docs/examples, run as their docstrings say."""

import sys

import pytest

import ranks

EXAMPLES = ranks.TESTS.parent / "docs" / "examples"


def run(name, n):
    argv = [sys.executable, "-m", "anycomm", "run", "-n", n, EXAMPLES / name]
    result = ranks.command(argv, deadline=200)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_pipeline_matches_a_single_process():
    losses, verdict = run("pipeline_1f1b.py", 2).splitlines()
    assert len(set(losses.split()[1:])) == 6
    assert verdict == "losses and gradients match a single process"


@pytest.mark.parametrize("n", [3, 4])
def test_the_sharded_evaluation_matches_a_single_process(n):
    sharded = run("sharded_evaluation.py", n)
    assert sharded == run("sharded_evaluation.py", 1)
    score, predictions, mistakes = (line.split()[1:] for line in sharded.splitlines())
    assert int(score[0]) + len(mistakes) == len(predictions[0]) == 103 and mistakes


def test_training_in_jax_matches_a_single_process():
    losses, verdict = run("jax_data_parallel.py", 3).splitlines()
    first, last = map(float, losses.split()[1::2])
    assert last < first / 2
    assert verdict == "the weights match a single process"


def test_the_work_queue_serves_whoever_is_ready():
    total, shares = (line.partition(": ")[2] for line in run("work_queue.py", 4).splitlines())
    slow, *quick = map(int, shares.split())
    assert int(total) == sum(task**2 for task in range(40))
    assert slow + sum(quick) == 40 and slow < min(quick)
