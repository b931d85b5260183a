"""Takes this process through an entrance, as a founder of a group or as a newcomer to it."""

import contextlib

from anycomm._control import membership, network, sockets
from anycomm._control.address import Address, local_name
from anycomm._control.entrance_client import Entry
from anycomm._control.meeting import Deadline
from anycomm._errors import BackendUnavailableError, MismatchError
from anycomm._runtime import backend_choice, startup
from anycomm._runtime.group import Group
from anycomm._runtime.monitor import Job, current_hub_id, reap_hubs
from anycomm._runtime.rebuild import Rebuilding, follow
from anycomm._runtime.settings import Settings
from anycomm._runtime.startup import Origin
from anycomm.plugin import Launch
from anycomm.plugin._registry import registry


def enter(
    where: Address | str,
    rank: int | None,
    size: int | None,
    settings: Settings,
    origin: Origin,
    process: int | None = None,
) -> Group:
    """A started group. `where` and `process` are a launcher's, if there is one."""
    agreed, timeout = settings, settings.timeout

    def accept(terms: membership.Terms) -> None:
        nonlocal agreed
        agreed = _agree(settings, terms)

    link_timeout = sockets.link_timeout(timeout)
    request = membership.Enter(
        t="enter", rank=rank, size=size, link_timeout=link_timeout, process=process
    )
    entry = Entry(where, request, Deadline(timeout), accept, current_hub_id())
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(reap_hubs)
        with contextlib.closing(entry):
            formed = entry.wait()
            assert entry.client
            control = follow(formed, entry.client, entry.secret, timeout)
        on_failure.pop_all()
    # Another's hub may end with that other's job, so this process's later groups don't use it.
    job = Job(formed["rank"], formed["size"], control, entry.lease.hub_id if entry.lease else None)
    job.secret, job.has_entrance, job.by_launcher = entry.secret, True, process is not None
    if formed["newcomer"]:
        job.started_by = "rebuild"
        return _start_despite_losses(job, agreed, origin)
    if job.by_launcher:
        return _start_despite_losses(job, settings, origin._replace(previous_rank=job.rank))
    job.started_by = "connect"
    group = startup.first_group(job, settings)
    with startup.closed_on_failure(group):
        startup.start(group, settings, origin)
    return group


def enter_launchers(found: Launch, process: int, settings: Settings, origin: Origin) -> Group:
    return enter(local_name(found.job), found.rank, found.size, settings, origin, process)


def _start_despite_losses(job: Job, settings: Settings, origin: Origin) -> Group:
    rebuilding = Rebuilding(startup.first_group(job, settings), settings, origin)
    try:
        return rebuilding.start(1, settings.timeout)
    except BaseException:
        with startup.closed_on_failure(rebuilding.group):
            raise


def _agree(own: Settings, terms: membership.Terms) -> Settings:
    """What a newcomer leaves open, it takes from the group. It loads the backend now."""
    asked = {"backend": own.backend, "device": own.device_kind, "check": own.check}
    theirs = {"backend": terms["backend"], "device": terms["device"], "check": terms["check"]}
    for name, value in asked.items():
        if value not in (None, theirs[name]):
            raise MismatchError(
                f"this newcomer asked for {name}={value!r}, and the group has "
                f"{name}={theirs[name]!r}; leave it out to take the group's"
            )
    if terms["host"] not in (None, network.host_key()):
        raise BackendUnavailableError(
            f"the group's backend, {terms['backend']!r}, reaches one host, and this newcomer is on "
            "another; found the group on a Gloo backend"
        )
    backend_choice.load(registry().backend(terms["backend"]))
    device = own.device or terms["device"]
    return Settings(terms["backend"], own.timeout, device, terms["check"], terms["two_levels"])
