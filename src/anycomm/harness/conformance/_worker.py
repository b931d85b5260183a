"""One rank of `anycomm check`: runs the cases that the runner sends it."""

import atexit
import contextlib
import gc
import os
import signal
import sys
import traceback
import warnings
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import anycomm
from anycomm import _arrays, _introspect
from anycomm._device import Device
from anycomm.harness.conformance import _catalog
from anycomm.harness.conformance._connection import (
    STARTUP_TIMEOUT,
    Payload,
    RunnerConnection,
    is_secondary,
)
from anycomm.harness.conformance._context import CaseState, Context, SkipError
from anycomm.harness.conformance._plugins import load_plugins
from anycomm.plugin._registry import registry


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Hide a framework's objects from the garbage collector, whose scans would add seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class Worker:
    def __init__(self, runner: RunnerConnection, settings: Payload) -> None:
        self._runner, self._settings = runner, settings
        self._frameworks = tuple(settings["frameworks"])
        self._cases = {case.id: case for case in _catalog.cases(self._frameworks)}
        self._shared: dict[bool | None, Any] = {}  # by `check`; building one can be slow
        self._extra: list[Any] = []
        self._imported: set[str] = set()
        self._unusable: dict[tuple[str, Device], str | None] = {}

    def run(self, backend: str, id: str) -> Payload:
        case, state = self._cases[id], CaseState()
        rule, started = case.rule, False
        try:
            context = self._context(backend, case, state)
            started = True
            unordered = "not a portable program on a backend that runs work in the order posted"
            context.skip_if(rule.host_order and context.stream_ordered, unordered)
            context.skip_if(rule.device and context.on_host, "host memory has no streams")
            context.skip_if(
                rule.streams and not context.stream_ordered, "needs a stream-ordered backend"
            )
            context.skip_if(
                rule.supervised and not context.supervised, "promised only for the NCCL backends"
            )
            rule.body(context, *case.arguments)
        except SkipError as reason:
            if state.failure is None:
                return {"skipped": str(reason)}
        except Exception as error:
            self.abandon(f"{state.step} raised {error!r}")
            return {"failure": state.failure, **_raised(state, error), "started": started}
        return {"failure": state.failure}

    def _context(self, backend: str, case: _catalog.Case, state: CaseState) -> Context:
        check = case.rule.check
        state.step = f"init({backend!r}, check={check})"
        if check not in self._shared:
            self._shared[check] = self._init(backend, check)
        comm = self._shared[check]
        load = partial(self._load, comm.device)
        native = _introspect.device_arrays(comm) if comm.device != "cpu" else None
        ranked = sorted(self._frameworks, key=lambda name: name != native)
        usable = (name for name in ranked + ["numpy"] * (native is None) if not load(name))
        framework = next((n for n in usable if not _arrays.adapter_named(n).immutable), None)
        if framework is None:
            reasons = "; ".join(str(load(name)) for name in ranked)
            raise anycomm.BackendUnavailableError(f"no arrays can be made: {reasons}")

        def own(comm: Any) -> Any:
            self._extra.append(comm)
            return comm

        def init() -> Any:
            return own(self._init(backend, None))

        key = (self._settings["seed"], zlib.crc32(case.id.encode()))
        rest = framework, self._frameworks, load, init, own, self._settings["timeout"]
        return Context(comm, self._runner, state, key, *rest)

    def _init(self, backend: str, check: bool | None) -> Any:
        first = backend not in self._imported
        if first:
            self._runner.report_step(f"the import of {backend}", STARTUP_TIMEOUT)
            self._imported.add(backend)
            with _importing(), contextlib.suppress(Exception):  # `init` reports it, on every rank
                registry().backend(backend).factory()
            self._runner.gather()  # a slow import must not count against the deadline
        self._runner.report_step(f"init({backend!r}, check={check})", 60 if first else None)
        options = {name: self._settings[name] for name in ("timeout", "device")}
        return anycomm.init(backend, check=check, **options)

    def _load(self, device: Device, name: str) -> str | None:
        if (name, device) not in self._unusable:
            self._runner.report_step(f"the import of {name}", STARTUP_TIMEOUT)
            reason = None
            try:
                with _importing():
                    _arrays.adapter_named(name).empty((1,), "uint8", device)
            except Exception as error:
                reason = f"{name} can't make arrays on {device.kind} here: {error!r:.150}"
            self._unusable[name, device] = next(filter(None, self._runner.gather(reason)), None)
        return self._unusable[name, device]

    def close(self, checks: list[bool | None]) -> Payload:
        state = CaseState("close()")
        self._runner.report_step(state.step)
        try:
            while self._extra:
                self._extra.pop().close()
            for check in checks:
                if check in self._shared:
                    self._shared.pop(check).close()
        except Exception as error:
            self.abandon(f"close() raised {error!r}")
            return _raised(state, error)
        return {}

    def abandon(self, reason: str) -> Payload:
        """Abort and close every communicator, which also wakes the ranks that wait for this one."""
        for comm in [*self._extra, *self._shared.values()]:
            for step in (partial(comm.abort, reason), comm.close):
                with contextlib.suppress(Exception):
                    step()
        self._extra.clear()
        self._shared.clear()
        return {}


def _raised(state: CaseState, error: Exception) -> Payload:
    text = f"{state.step}: raised {type(error).__name__}: {error}"
    if not isinstance(error, anycomm.CommError) or error.__cause__:
        text += "\n" + "".join(traceback.format_exception(error, limit=-6))
    unavailable = isinstance(error, anycomm.BackendUnavailableError)
    return {
        "raised": text.rstrip(),
        "secondary": is_secondary(error),
        "unavailable": str(error) * unavailable,
    }


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # only the runner reports Ctrl-C
    warnings.filterwarnings("ignore", module="paddle")
    runner = RunnerConnection(introduce="--introduce" in sys.argv)
    settings = runner.next_request()
    if settings is None:
        return
    load_plugins(settings["plugins"])
    worker = Worker(runner, settings)
    runner.reply(None)
    while request := runner.next_request():
        runner.reply(getattr(worker, request["do"])(*request["with"]))


if __name__ == "__main__":
    main()
    if "PMI_PORT" in os.environ:  # MPICH signs off in C's exit, or mpiexec kills the job
        sys.exit()
    # Tearing the frameworks' modules down would take longer than a hundred cases.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
