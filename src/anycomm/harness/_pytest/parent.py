"""The pytest process that the user started. It hands each `comm` test to ranks, and reports."""

import contextlib
import json
import sys
from collections.abc import Generator
from typing import Any

import pytest

from anycomm._errors import BackendUnavailableError
from anycomm._launch.detect import detect
from anycomm.harness._pytest.worlds import VARIABLE, World, setting
from anycomm.harness.conformance._plugins import load_plugins
from anycomm.harness.conformance._processes import Processes, RanksLostError
from anycomm.plugin._registry import registry, why_unavailable


class RanksFailedError(Exception):
    """A test failed on its ranks. The message is the whole failure report."""


class Parent:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._available: dict[str, list[str]] = {}
        self._files: dict[str, None] = {}
        self._processes: dict[tuple[int, bool], Processes] = {}
        load_plugins(setting(config, "plugins"))

    def available(self, device: str | None) -> list[str]:
        kind = (device or "cpu").partition(":")[0]
        if kind not in self._available:
            self._available[kind] = [
                entry.name
                for entry in registry().backends
                if entry.info and kind in entry.info.memory and not why_unavailable(entry)
            ]
        return self._available[kind]

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield  # other plugins select and order the real items
        for index, item in enumerate(items):
            world = getattr(getattr(item, "callspec", None), "params", {}).get("_anycomm_world")
            if isinstance(world, World) and item.parent:
                items[index] = RankedItem.from_parent(
                    item.parent, name=item.name, original=item, world=world, run=self._run
                )
                self._files[str(item.path)] = None

    def pytest_sessionfinish(self) -> None:
        while self._processes:
            self._processes.popitem()[1].shutdown()

    def _run(self, nodeid: str, world: World) -> list[dict[str, Any]]:
        if detect().size > 1:
            raise RanksFailedError("tests start their own ranks; run pytest without a launcher")
        try:
            key = (world.ranks, registry().backend(world.backend).needs_mpirun)
            if key not in self._processes:
                self._processes[key] = self._start(*key)
        except BackendUnavailableError as error:
            raise RanksFailedError(str(error)) from None
        processes, keep = self._processes[key], False
        try:
            replies = processes.request({"test": nodeid}, world.deadline)
            # Reuse the ranks only if all passed or all skipped; otherwise they may be out of step.
            keep = len({(reply["outcome"], reply["inits"]) for reply in replies}) == 1
            keep = keep and replies[0]["outcome"] in ("passed", "skipped")
            return replies
        except RanksLostError as error:
            failures = _failures([error.replies.get(rank, {}) for rank in range(world.ranks)])
            raise RanksFailedError("\n\n".join([*failures, f"The test {error}"])) from None
        finally:
            if not keep:
                self._processes.pop(key).kill()

    def _start(self, ranks: int, mpi: bool) -> Processes:
        invoked = self._config.invocation_params
        plan = {"files": list(self._files), "available": self._available, "path": sys.path}
        argv = [sys.executable, "-P", "-m", "anycomm.harness._pytest.rank", *map(str, invoked.args)]
        with contextlib.chdir(invoked.dir):
            return Processes(argv, ranks, mpi=mpi, env={VARIABLE: json.dumps(plan)})


def _failures(replies: list[dict[str, Any]]) -> list[str]:
    """Tracebacks for the ranks that failed, and one line for those that failed as a result."""
    failed = [(rank, r) for rank, r in enumerate(replies) if r.get("outcome") == "failed"]
    causes: dict[str, list[str]] = {}
    for rank, reply in [item for item in failed if not item[1]["secondary"]] or failed:
        causes.setdefault(reply["text"], []).append(str(rank))
    parts = [
        f"--- on rank{'s' * (len(ranks) > 1)} {', '.join(ranks)} of {len(replies)} ---\n{text}"
        for text, ranks in causes.items()
    ]
    if secondary := [str(rank) for rank, reply in failed if reply["text"] not in causes]:
        parts.append(
            f"That ended the test on rank{'s' * (len(secondary) > 1)} {', '.join(secondary)}."
        )
    return parts


class RankedItem(pytest.Item):
    """Stands in for a test function, so that none of its fixtures is set up in this process."""

    def __init__(self, *, original: Any, world: World, run: Any, **options: Any) -> None:
        super().__init__(**options)
        self._original, self._world, self._run = original, world, run
        self.obj = original.obj  # a `skipif` given as text is evaluated in its globals
        self.own_markers.extend(original.own_markers)
        self.keywords.update(original.keywords)

    def runtest(self) -> None:
        replies = self._run(self.nodeid, self._world)
        for rank, reply in enumerate(replies):
            for title, text in reply["output"].items():
                self.add_report_section("call", f"{title} of rank {rank}", text)
        outcomes = {reply["outcome"]: reply["text"] for reply in replies if not reply["secondary"]}
        if "xfailed" in outcomes and "failed" not in outcomes:
            pytest.xfail(outcomes["xfailed"])
        if failures := _failures(replies):
            raise RanksFailedError("\n\n".join(failures))
        if "skipped" in outcomes:
            raise pytest.skip.Exception(outcomes["skipped"], _use_item_location=True)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, RanksFailedError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> Any:
        return self._original.reportinfo()
