"""pytest on one rank: collects as its parent did, and runs the tests that the parent names."""

import contextlib
import json
import os
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest

import anycomm
from anycomm.harness._pytest.worlds import VARIABLE, World, setting
from anycomm.harness.conformance._connection import STARTUP_TIMEOUT, RunnerConnection, is_secondary
from anycomm.harness.conformance._plugins import load_plugins
from anycomm.plugin._registry import registry

# Options that only the parent process may act on, with the values that turn them off in a rank.
_PARENT_ONLY = {
    "xmlpath": None,
    "basetemp": None,
    "log_file": os.devnull,
    "report_log": None,
    "usepdb": False,
    "trace": False,
    "lf": False,
    "stepwise": False,
    "cacheclear": False,
    "maxfail": 0,
    "numprocesses": 0,
    "dist": "no",
    "keyword": "",
    "markexpr": "",
    "deselect": None,
}


class Rank:
    def __init__(self, config: pytest.Config) -> None:
        self._plan = json.loads(os.environ.pop(VARIABLE))
        self._comm: Any = None
        self._inits = 0
        self._reply: dict[str, Any] = {}
        for name, value in _PARENT_ONLY.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        config.args = self._plan["files"]

    def pytest_configure(self, config: pytest.Config) -> None:
        load_plugins(setting(config, "plugins"))

    def available(self, device: str | None) -> list[str]:
        return list(self._plan["available"].get((device or "cpu").partition(":")[0], ()))

    def communicator(self, world: World) -> Iterator[Any]:
        self._runner.report_step(f"the import of {world.backend}", STARTUP_TIMEOUT)
        registry().backend(world.backend).factory()
        self._runner.gather()  # a slow import or fixture must not count against the timeout
        self._runner.report_step("the test")
        self._inits += 1
        options = {"timeout": world.timeout, "device": world.device, "check": world.check}
        self._comm = comm = anycomm.init(world.backend, **options)  # type: ignore[arg-type]
        yield comm
        self._comm = None
        comm.close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        self._runner = runner = RunnerConnection()
        while request := runner.next_request():
            self._reply = {"outcome": "passed", "text": "", "secondary": False, "output": {}}
            if item := items.get(request["test"]):
                # The next test is unknown, so keep fixtures of a wider scope until a test arrives
                # that doesn't need them.
                session._setupstate.teardown_exact(item)
                item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
            else:
                text = "this rank didn't collect the test; its id must be the same in every process"
                self._reply |= {"outcome": "failed", "text": text}
            runner.reply({**self._reply, "inits": self._inits})
        session.testsfailed = 0
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        output = {"stdout": report.capstdout, "stderr": report.capstderr, "log": report.caplog}
        self._reply["output"] = {title: text for title, text in output.items() if text}
        if call.excinfo is None or self._reply["outcome"] != "passed":
            return report
        error = call.excinfo.value
        if hasattr(report, "wasxfail"):
            self._reply |= {"outcome": "xfailed", "text": report.wasxfail}
        elif report.skipped:
            self._reply |= {"outcome": "skipped", "text": str(error)}
            return report
        else:
            self._reply |= {
                "outcome": "failed",
                "text": report.longreprtext,
                "secondary": is_secondary(error),
            }
        if self._comm is not None:
            with contextlib.suppress(anycomm.CommError):
                self._comm.abort(f"the test raised {error!r:.500}")
        return report


if __name__ == "__main__":
    sys.path[:] = json.loads(os.environ[VARIABLE])["path"]
    sys.exit(pytest.main(sys.argv[1:]))
