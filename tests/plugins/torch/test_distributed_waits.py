"""When the torch backend's calls return, and what they raise when ranks disagree or are late."""

import inspect
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest

import anycomm
import ranks
from plugins.torch import distributed_job
from plugins.torch.distributed_job import await_file, error_of
from shared_job import Cases, assert_passed

case = Cases()
BRIEF = timedelta(seconds=0.3)


def raised_while_rank_1_is_away(dist, path, call):
    """On rank 0, what the call raises."""
    if dist.get_rank():
        return await_file(path)
    error = error_of(call)
    Path(path).touch()
    assert isinstance(error, anycomm.CommTimeoutError) and isinstance(error, RuntimeError), error
    assert error.ranks == (1,)
    return error


def calls(torch, dist, n):
    """One of each collective, with `n` elements for each rank. Each is on one line."""
    ones, root = torch.ones, dist.get_rank() == 0
    x, two, pair = ones(n), ones(2 * n), [ones(n), ones(n)]
    return [
        lambda **how: dist.all_reduce(x, **how),
        lambda **how: dist.all_reduce(ones(n, 2).t(), **how),
        lambda **how: dist.all_reduce(x.long(), dist.ReduceOp.AVG, **how),
        lambda **how: dist.all_reduce(x.to_sparse(), **how),
        lambda **how: dist.all_reduce_coalesced([ones(n), ones(n)], **how),
        lambda **how: dist.broadcast(x, 1, **how),
        lambda **how: dist.reduce(x, 0, **how),
        lambda **how: dist.all_gather(pair, ones(n), **how),
        lambda **how: dist.all_gather_into_tensor(two, x, **how),
        lambda **how: dist.gather(x, pair if root else None, 0, **how),
        lambda **how: dist.scatter(x, None if root else pair, 1, **how),
        lambda **how: dist.reduce_scatter(x, pair, **how),
        lambda **how: dist.reduce_scatter_tensor(x, two, **how),
        lambda **how: dist.all_to_all(pair, [ones(n), ones(n)], **how),
        lambda **how: dist.all_to_all_single(two, ones(2 * n), [n, n], [n, n], **how),
    ]


def assert_names_its_line(error, call, kind=anycomm.MismatchError):
    assert isinstance(error, kind) and isinstance(error, RuntimeError), error
    assert f"test_distributed_waits.py:{inspect.getsourcelines(call)[1]}" in str(error), error


@case
def every_form_returns_before_the_other_rank_has_come(torch, dist, path):
    if dist.get_rank():
        await_file(path)
    forms = [*calls(torch, dist, 3), *calls(torch, dist, 50_000)]
    works = [call(async_op=True) for call in forms]
    works.append(
        dist.all_gather(
            [torch.ones(1), torch.ones(2)], torch.ones(1 + dist.get_rank()), async_op=True
        )
    )
    Path(path).touch()
    assert all(work.wait() is not False for work in works)


@case
def the_work_of_a_groups_own_method_says_when_it_is_complete(torch, dist, path):
    group, x = dist.group.WORLD, torch.ones(1)
    works, limit = [group.allreduce(x), group.barrier()], time.monotonic() + 20
    while not all(work.is_completed() for work in works):
        assert time.monotonic() < limit
    assert x.item() == 2


@case
def a_mismatch_names_the_programs_line_in_every_call(torch, dist, path):
    for index, call in enumerate(calls(torch, dist, 2 + dist.get_rank())):
        group = dist.new_group()
        wait = lambda: call(group=group, async_op=True).wait()  # noqa: B023, E731
        error = error_of(wait if index % 2 else lambda: call(group=group))  # noqa: B023
        assert_names_its_line(error, call)
        dist.destroy_process_group(group)


@case
def a_mismatch_names_the_line_of_a_functional_collective(torch, dist, path):
    from torch.distributed._functional_collectives import all_reduce

    x = torch.ones(2 + dist.get_rank())
    call = lambda: all_reduce(x, "sum", dist.group.WORLD).wait()  # noqa: E731
    assert_names_its_line(error_of(call), call, RuntimeError)  # it has come through C++


@case
def a_message_of_another_length_is_a_mismatch(torch, dist, path):
    for tag, early in ((0, False), (4, False), (4, True)):
        group, x = dist.new_group(), torch.ones(2 + dist.get_rank())
        if dist.get_rank():
            error_of(lambda: [dist.send(x, 0, group, each) for each in [tag, 5][: 1 + early]])  # noqa: B023
        else:
            if early:
                dist.recv(torch.ones(3), 1, group, 5)
            receive = lambda: dist.recv(x, 1, group, tag)  # noqa: B023, E731
            assert_names_its_line(error_of(receive), receive)
        dist.barrier()
        error_of(lambda: dist.destroy_process_group(group))  # noqa: B023


@case
def a_refused_call_is_not_paired_with_the_next(torch, dist, path):
    x = torch.ones(1)
    if dist.get_rank():
        assert error_of(lambda: dist.all_gather([x] * 3, x))
    error = error_of(lambda: dist.all_gather([x, x + 1], x + 1))
    assert isinstance(error, anycomm.RemoteError) and "each of 2 ranks" in str(error), error


@case
def a_future_carries_the_error(torch, dist, path):
    if dist.get_rank():
        await_file(path)
        assert error_of(lambda: dist.all_reduce(torch.ones(3)))
    else:
        future = dist.all_reduce(torch.ones(2), async_op=True).get_future()
        Path(path).touch()
        assert "MismatchError" in repr(error_of(future.wait))


@case
def the_error_comes_out_of_backward(torch, dist, path):
    for overlaps in (False, True):
        group = dist.new_group()
        group._get_backend(torch.device("cpu")).calls.overlaps = overlaps
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(2, 2), process_group=group
        )
        loss = model(torch.ones(2)).sum()
        time.sleep(0.1 * dist.get_rank())
        error = error_of(partial(dist.barrier, group) if dist.get_rank() else loss.backward)
        assert isinstance(error, anycomm.MismatchError), error


@case
def a_wait_that_gives_up_leaves_the_call_going_on(torch, dist, path):
    x = torch.ones(1)
    work = None if dist.get_rank() else dist.all_reduce(x, async_op=True)
    raised_while_rank_1_is_away(dist, path, lambda: work.wait(BRIEF))
    (work or dist.all_reduce(x, async_op=True)).wait()
    assert x.item() == 2


@case
def a_groups_timeout_can_be_changed(torch, dist, path):
    c10d = dist.distributed_c10d
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(BRIEF)
    error = raised_while_rank_1_is_away(dist, path, lambda: dist.all_reduce(torch.ones(1)))
    assert error is None or "after 0.3 s in call 1 all_reduce" in str(error)


@case
def a_monitored_barrier_names_who_is_late(torch, dist, path):
    error = raised_while_rank_1_is_away(dist, path, lambda: dist.monitored_barrier(timeout=BRIEF))
    assert error is None or "Rank 1 failed to pass monitoredBarrier in 300 ms" in str(error)


@case
def a_receive_times_out_whatever_it_matches(torch, dist, path):
    for source, tag in ((1, 0), (None, 0), (1, 2), (None, 2)):
        group = dist.new_group(timeout=BRIEF)
        receive = lambda: dist.recv(torch.ones(1), source, group, tag)  # noqa: B023, E731
        raised_while_rank_1_is_away(dist, f"{path}{source}{tag}", receive)
        dist.destroy_process_group(group)


@case
def a_group_fails_without_the_others(torch, dist, path):
    group = dist.new_group(timeout=BRIEF)
    raised_while_rank_1_is_away(dist, path, lambda: dist.barrier(group))
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == 2


@case
def asking_whether_a_receive_is_complete_starts_no_timeout(torch, dist, path):
    group, x = dist.new_group(timeout=timedelta(seconds=1)), torch.zeros(2)
    if dist.get_rank():
        await_file(path)
        for tag in (0, 1):
            dist.isend(torch.ones(1), 0, group, tag).wait(timedelta(seconds=30))
    else:
        works = [dist.irecv(x[tag], 1, group, tag) for tag in (0, 1)]
        for _ in range(15):
            assert not any(work.is_completed() for work in works)
            time.sleep(0.1)
        Path(path).touch()
        assert all(work.wait(timedelta(seconds=30)) for work in works) and x.tolist() == [1, 1]
    dist.barrier()


@case
def a_group_is_destroyed_without_the_other_ranks(torch, dist, path):
    group = dist.new_group()
    dist.all_reduce(torch.ones(1), group=group)
    if dist.get_rank():
        await_file(path)
    dist.destroy_process_group(group)
    Path(path).touch()


def job(folder, backend):
    failures = distributed_job.on_own_groups(case, folder, backend)
    if ranks.my_rank() == 0:
        return failures, error_of(lambda: distributed_job.join(f"{folder}/absent", backend, 0.3))
    return failures, None


@pytest.fixture(scope="module", params=distributed_job.EVERY_SETUP)
def found(request, tmp_path_factory):
    return distributed_job.values(job, 2, tmp_path_factory.mktemp("waits"), request.param)


@pytest.mark.parametrize("name", case)
def test(found, name):
    assert_passed(name, [failures for failures, _ in found])


def test_a_rank_that_never_joins_is_named(found):
    assert isinstance(found[0][1], anycomm.CommTimeoutError)
    assert found[0][1].ranks == (1,)
