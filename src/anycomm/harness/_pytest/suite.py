"""The conformance suite as pytest tests."""

from collections.abc import Callable, Sequence

import pytest

from anycomm.harness.conformance._catalog import Case, matching
from anycomm.harness.conformance._plugins import load_plugins
from anycomm.harness.conformance._runner import Runner, Settings
from anycomm.plugin._registry import registry


def build(backend: str, worlds: Sequence[Settings], huge: bool) -> Callable[..., None]:
    load_plugins(worlds[0].plugins)
    runners = [Runner([registry().backend(backend)], settings) for settings in worlds]
    for pattern, reason in worlds[0].skips:
        if not reason.strip():
            raise ValueError(f"the skip of {pattern!r} needs a reason")
        if not matching(pattern, runners[0].cases):
            raise ValueError(f"the skip of {pattern!r} matches no case")
    tests = [
        pytest.param(runner, case, id=f"n{runner.settings.ranks}-{case.id if case else 'close'}")
        for runner in runners
        for case in [*runner.applicable(huge=huge), None]
    ]
    outcomes: dict[Runner, set[str]] = {}

    @pytest.mark.parametrize(("runner", "case"), tests)
    def test(request: pytest.FixtureRequest, runner: Runner, case: Case | None) -> None:
        if runner not in outcomes:
            outcomes[runner] = set()
            request.config.add_cleanup(runner.shutdown)  # type: ignore[arg-type]
        if case is None:
            if fault := runner.shutdown():
                pytest.fail(fault, pytrace=False)
            if outcomes[runner] == {"skipped"}:
                pytest.fail("a run in which nothing passed is a failure", pytrace=False)
            return
        result = runner.run(backend, case)
        outcomes[runner].add(result.status)
        if result.status == "skipped":
            pytest.skip(result.message)
        if result.status == "failed":
            text = f"{result.message}\nrule: {case.rule.text}\nrerun: {result.rerun}"
            pytest.fail(text, pytrace=False)

    return test
