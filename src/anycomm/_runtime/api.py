"""`init` and `adopt`."""

import os
import sys

from anycomm._core.communicator import Communicator
from anycomm._errors import CommError
from anycomm._launch import variables
from anycomm._launch.detect import detect
from anycomm._runtime import exit_handlers, process, startup
from anycomm._runtime.adoption import adoption_of
from anycomm._runtime.join import join
from anycomm._runtime.lifecycle import communicator
from anycomm._runtime.monitor import jobs
from anycomm._runtime.settings import Settings
from anycomm._runtime.startup import Origin
from anycomm.plugin import Adoption, Launch


def init(
    backend: str | None = None,
    *,
    timeout: float = 600.0,
    device: str | None = None,
    check: bool | None = None,
) -> Communicator:
    """Join the ranks that the launcher started, or make a world of one. Collective.

    With no `backend` it takes ANYCOMM_BACKEND, else the first that every rank can use. `device` is
    "cpu", "cuda" or "kind:N". `check=True` compares calls before data moves on NCCL too, and
    `check=False` only compares in the background.
    """
    return _start(Settings(backend, timeout, device, check), None)


def adopt(
    obj: object,
    *,
    backend: str | None = None,
    timeout: float = 600.0,
    device: str | None = None,
    check: bool | None = None,
) -> Communicator:
    """A communicator with the ranks of another library's group. Collective among them.

    It has channels of its own, on the backend that matches the group unless one is named.
    """
    adoption = adoption_of(obj)
    device = device or (adoption.device if backend is None else None)
    return _start(Settings(backend or adoption.backend, timeout, device, check), adoption)


def prepare(settings: Settings) -> Settings:
    """Ready this process for a communicator. Gives the settings, checked."""
    # A free-threaded Python takes the GIL up again for the compiled core, unless it is forbidden.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise CommError("anycomm needs the GIL; run Python without PYTHON_GIL=0 or -X gil=0")
    process.install()
    return settings.checked()


@exit_handlers.deferring()
def _start(settings: Settings, adoption: Adoption | None) -> Communicator:
    settings = prepare(settings)
    found = detect(timeout=settings.timeout) if adoption is None else _detect_leniently()
    origin = Origin(None if adoption else found, None if found.size == 1 else found.local_rank)
    if not adoption and (number := _process_number(found)) is not None:
        from anycomm._runtime import entering  # other jobs start sooner without it

        process.enter_job()
        return communicator(entering.enter_launchers(found, number, settings, origin))
    if (adoption or found).size > 1:
        process.enter_job()
    group = startup.first_group(join(found, adoption, settings.timeout), settings)
    with startup.closed_on_failure(group):
        startup.start(group, settings, origin)
    return communicator(group)


def _process_number(found: Launch) -> int | None:
    """None unless this `init` goes through the entrance of `anycomm run --restarts`.

    That serves one communicator at a time.
    """
    if found.launcher != "anycomm" or not os.environ.get(variables.PROCESS):
        return None
    in_use = any(job.by_launcher and 0 in job.groups for job in list(jobs))
    return None if in_use else variables.number(os.environ, variables.PROCESS)


def _detect_leniently() -> Launch:
    """An adopted group needs no launcher, so its variables are only a hint."""
    try:
        return detect(timeout=None)
    except ValueError:
        return detect({})
