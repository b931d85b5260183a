"""What the ranks run. Each program gives one record for each of the job's points."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from _targets import paired
from _targets.peers import Torch
from _targets.whole_set.measure import against_mpi4py

import anycomm
from anycomm import _introspect
from anycomm._launch.detect import detect
from anycomm.harness.bench._timing import fused

Job = dict[str, Any]
Records = Iterator[dict[str, Any]]

_COUNTED_CALLS = 3
_TIMEOUT = 120


def _init(job: Job, two_levels: bool = True) -> Any:
    if two_levels:
        os.environ.pop("ANYCOMM_TWO_LEVEL", None)
    else:
        os.environ["ANYCOMM_TWO_LEVEL"] = "0"
    return anycomm.init(job["backend"], timeout=_TIMEOUT)


def mpi4py(control: Any, job: Job) -> Records:
    with _init(job) as comm:
        yield from against_mpi4py(comm, control, job)


def torch(control: Any, job: Job) -> Records:
    with _init(job) as comm:
        os.environ["GLOO_SOCKET_IFNAME"] = job["interface"]  # torch would choose loopback
        yield from paired.against(Torch(comm, job["folder"]), comm, control, job)


def levels(control: Any, job: Job) -> Records:
    with _init(job) as on, _init(job, two_levels=False) as off:
        for op, nbytes in job["points"]:
            case = paired.case_of(on, op, nbytes, job)
            variants = {paired.OURS: case.calls(on), "two levels off": case.calls(off)}
            times = paired.time_variants(control, case, variants, op, nbytes, job)
            yield times | {"peer": "anycomm", "path": _introspect.last_path(on)}


def _sent_bytes(control: Any, interface: str) -> int:
    """All that has left this host, read while no rank is in a measured call."""
    control.barrier()
    lines = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    (sent,) = (int(counts.split()[8]) for name, _, counts in lines if name.strip() == interface)
    control.barrier()
    return sent


def traffic(control: Any, job: Job) -> Records:
    """`on` and `off` are the bytes that left each rank's host, for one call."""
    with _init(job) as on, _init(job, two_levels=False) as off:
        for op, nbytes in job["points"]:
            case, record = paired.case_of(on, op, nbytes, job), {"op": op, "bytes": nbytes}
            for name, comm in (("on", on), ("off", off)):
                calls = case.calls(comm)
                # This also makes the connections.
                paired.validate(case, {f"two levels {name}": calls}, op, nbytes)
                before = _sent_bytes(control, job["interface"])
                fused(*calls * _COUNTED_CALLS)()
                sent = _sent_bytes(control, job["interface"]) - before
                record[name] = control.all_gather_object(sent / _COUNTED_CALLS)
            yield record


def be_a_rank(job: Job) -> list[dict[str, Any]]:
    if job["bind"]:
        launch = detect()
        paired.bind(launch.rank, launch.size)
    program = {f.__name__: f for f in (mpi4py, torch, levels, traffic)}[job["program"]]
    with _init(job) as control:
        return list(program(control, job | {"folder": os.getcwd()}))
