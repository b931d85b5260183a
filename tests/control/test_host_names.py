"""Errors in a job on several hosts name the hosts of the ranks at fault."""

import os

import pytest

import anycomm
import launched
from anycomm._control import rendezvous_server
from anycomm._control.client import Client
from anycomm.plugin import Backend, BackendInfo, register
from hosts import cluster
from launched import attempt


class Never:
    def done(self):
        return False


class Unconnected(Backend):
    """It needs no library, which would take longer to load than these failures take."""

    def post(self, sends, recvs, stream):
        return Never()


def failures():
    rank = int(os.environ["RANK"])
    register(BackendInfo("none", 1, lambda: Unconnected))
    register(BackendInfo("some", 1, lambda: Unconnected, unavailable=lambda: "no" * (rank == 1)))
    seen = {"unavailable": attempt(anycomm.init, "some", timeout=90)}
    seen["settings"] = attempt(anycomm.init, "none", check=rank == 2, timeout=90)
    for kind in ("timeout", "remote", "lost"):
        comm = anycomm.init("none", check=False, timeout=90)  # so that split needs no transfer
        child = comm.split(0 if rank else None, -rank)
        if rank == 2 and kind == "remote":
            child.abort("on purpose")
        elif rank == 2 and kind == "lost":
            os._exit(0)
        elif rank == 1:
            seen[kind] = attempt(child.recv_object, 0, timeout=0.2 if kind == "timeout" else 90)
        if kind != "lost":
            launched.together(kind, 3)
    return seen


def test_each_kind_of_error_names_the_host_once():
    with cluster() as hosts:
        seen = launched.values(hosts.plain([0, 0, 1]), failures)
    for own in seen:
        assert own["unavailable"][2].endswith("unavailable: no\n  hosts: rank 1 on alpha")
        assert own["settings"][2].endswith("\n  hosts: ranks 0, 1 on alpha; rank 2 on beta")
    kinds = {"timeout": "CommTimeoutError", "remote": "RemoteError", "lost": "PeerLostError"}
    for name, kind in kinds.items():
        error = seen[1][name]
        assert error[:2] == [kind, [0]], error  # the child's rank 0 is the job's rank 2
        assert error[2].endswith("\n  hosts: rank 2 on beta") and error[2].count("beta") == 1


def dies_at_the_rendezvous(victim):
    """A third rank never comes, so the victim ends while both wait."""
    rank, authenticate = int(os.environ["RANK"]), Client.authenticate
    if rank == victim == 0:
        rendezvous_server.RendezvousServer.joined = lambda *_: os._exit(0)
    elif rank == victim:
        Client.authenticate = lambda *args: authenticate(*args) and os._exit(0)
    return attempt(anycomm.init, timeout=90)


@pytest.mark.parametrize(("victim", "host"), [(0, "alpha"), (1, "beta")])
def test_a_rank_that_ends_at_the_rendezvous_has_its_host_named(victim, host):
    with cluster() as hosts:
        (error,) = launched.values(hosts.plain([0, 1, 1])[:2], dies_at_the_rendezvous, victim)
    assert error[:2] == ["PeerLostError", [victim]]
    assert error[2].endswith(f"in init\n  hosts: rank {victim} on {host}")
