"""The conformance suite as pytest tests."""

from collections.abc import Callable, Sequence

import pytest

from anycomm.harness.conformance._catalog import Case, matching
from anycomm.harness.conformance._plugins import load_plugins
from anycomm.harness.conformance._referee import Referee, Settings
from anycomm.plugin._registry import registry


def build(backend: str, worlds: Sequence[Settings], huge: bool) -> Callable[..., None]:
    load_plugins(worlds[0].plugins)
    referees = [Referee([registry().backend(backend)], settings) for settings in worlds]
    for pattern, reason in worlds[0].skips:
        if not reason.strip():
            raise ValueError(f"the skip of {pattern!r} needs a reason")
        if not matching(pattern, referees[0].cases):
            raise ValueError(f"the skip of {pattern!r} matches no case")
    tests = [
        pytest.param(referee, case, id=f"n{referee.settings.ranks}-{case.id if case else 'close'}")
        for referee in referees
        for case in [*referee.applicable(huge=huge), None]
    ]
    outcomes: dict[Referee, set[str]] = {}

    @pytest.mark.parametrize(("referee", "case"), tests)
    def test(request: pytest.FixtureRequest, referee: Referee, case: Case | None) -> None:
        if referee not in outcomes:
            outcomes[referee] = set()
            request.config.add_cleanup(referee.dismiss)  # type: ignore[arg-type]
        if case is None:
            if fault := referee.dismiss():
                pytest.fail(fault, pytrace=False)
            if outcomes[referee] == {"skipped"}:
                pytest.fail("a run in which nothing passed is a failure", pytrace=False)
            return
        result = referee.run(backend, case)
        outcomes[referee].add(result.status)
        if result.status == "skipped":
            pytest.skip(result.message)
        if result.status == "failed":
            text = f"{result.message}\nrule: {case.rule.text}\nrerun: {result.rerun}"
            pytest.fail(text, pytrace=False)

    return test
