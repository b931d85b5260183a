"""`connect` and `invite`, between processes that no launcher started."""

import contextlib
import os
import pickle
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anycomm
import apart
import ranks
from anycomm._control import entrance_client, protocol
from launched import attempt, free_port

TOKEN = "a token that no error may repeat"
MISLEADING = {"RANK": "7", "WORLD_SIZE": "x", "LOCAL_RANK": "5", "MASTER_ADDR": "", "PMI_RANK": "3"}


def local():
    return f"127.0.0.1:{free_port()}"


def total(comm):
    return int(comm.all_reduce(np.array([comm.rank + 1]))[0])


def member(address, rank, size=None, options=None):
    before = dict(os.environ)
    with anycomm.connect(address, rank, size, **{"timeout": 60, **(options or {})}) as comm:
        facts = comm.rank, comm.size, comm.local_rank, comm.backend, comm.previous_ranks
        assert dict(os.environ) == before
        return *facts, total(comm)


def turned_away(address, rank, size=None, options=None):
    return attempt(anycomm.connect, address, rank, size, **{"timeout": 60, **(options or {})})


@pytest.mark.parametrize("options", [{}, {"token": TOKEN}])
def test_processes_meet_at_an_address_whatever_a_launcher_has_set(options):
    address = local()
    with apart.processes({**MISLEADING, "ANYCOMM_BACKEND": "mpi"}) as start:
        members = [start(member, address, rank, 3, options) for rank in (2, 1, 0)][::-1]
        assert [each.value() for each in members] == [
            (rank, 3, rank, "shm", (0, 1, 2), 6) for rank in range(3)
        ]


def inviting(size):
    with anycomm.invite(size) as invitation:
        with open(f"{os.environ['ANYCOMM_TEST_FOLDER']}/invitation", "wb") as file:
            pickle.dump(invitation, file)
        apart.mark("invited")
        apart.await_mark("over")
    return turned_away(invitation, 0)


def test_an_outsider_invites_and_the_invitation_or_its_text_is_enough():
    with apart.processes() as start:
        inviter = start(inviting, 2)
        apart.await_mark("invited", start.folder)
        with open(f"{start.folder}/invitation", "rb") as file:
            invitation = pickle.load(file)
        with invitation:  # a copy closes nothing
            pass
        for _ in range(2):  # it serves one group after another
            members = [start(member, invitation, 0), start(member, f"{invitation}\n", 1)]
            assert [each.value()[::5] for each in members] == [(0, 3), (1, 3)]
        apart.mark("over", start.folder)
        kind, _, text = inviter.value()
    assert kind == "CommError" and "has been closed" in text
    secret = str(invitation).partition("@")[0]
    assert len(secret) == 32
    assert secret not in text + repr(invitation) + repr(vars(invitation))


def two_jobs(invitation, first):
    """Only rank 0 of each job is in the third group, whose failure is its own."""
    with anycomm.init(timeout=60) as job:
        error = None
        if job.rank == 0:
            with anycomm.connect(invitation, first) as third:
                assert (total(third), third.local_rank) == (3, first)
                error = attempt(third.all_reduce, np.zeros(1 + first))[0]
        return error, total(job)


def test_ranks_of_two_jobs_form_a_third_group():
    with anycomm.invite(2) as invitation, apart.processes() as start:
        started = [
            start(two_jobs, invitation, job, env={"RANK": rank, **variables})
            for job in range(2)
            for variables in [{"WORLD_SIZE": "2", "ANYCOMM_JOB": f"{os.getpid()}-{job}"}]
            for rank in "01"
        ]
        assert [each.value() for each in started] == [("MismatchError", 3), (None, 3)] * 2


def in_several(addresses, rank):
    def join(address):
        return anycomm.connect(address, rank, 2, timeout=60)

    with ThreadPoolExecutor() as pool:
        comms = list(pool.map(join, addresses if rank else addresses[::-1]))[:: 1 if rank else -1]
    totals = [total(comm) for comm in comms]
    for comm in comms:
        comm.close()
    for broken in (False, True, False, False):  # and at one address, again and again
        with join(addresses[0]) as comm:
            comm.abort() if broken else totals.append(total(comm))
    return totals


def test_a_process_is_in_several_groups_at_once_and_in_turn():
    addresses = [local() for _ in range(3)]
    with apart.processes() as start:
        members = [start(in_several, addresses, rank) for rank in range(2)]
        assert [each.value() for each in members] == [[3] * 6] * 2


def patient_member(address, rank, size, options):
    with anycomm.connect(address, rank, size, timeout=60, **options) as comm:
        apart.mark("formed")
        apart.await_mark("over")
        assert comm.rebuild() is comm
        return total(comm)


def intruders(address, options):
    """One process, since each would take longer to start than to be refused."""
    errors = [
        turned_away(address, 1, 3, options),
        turned_away(address, 0, 3, options),
        turned_away(address, 2, 4, options),
        turned_away(address, 2, 3, {"token": "a guess"}),
        turned_away(address, None, None, {"token": "a guess"}),
    ]
    if options:
        errors.append(turned_away(address, 2, 3))
    protocol.VERSION += 1
    return [*errors, turned_away(address, 2, 3, options)]


@pytest.mark.parametrize("options", [{}, {"token": TOKEN}])
def test_intruders_are_told_why_and_the_group_goes_on(options):
    address = local()
    with apart.processes() as start:
        members = [start(patient_member, address, rank, 3, options) for rank in range(3)]
        apart.await_mark("formed", start.folder)
        errors = start(intruders, address, options).value()
        apart.mark("over", start.folder)
        assert [each.value() for each in members] == [6] * 3
    wrong = "is not the group's" if options else "the group has none"
    reasons = ["rank 1 is taken", "rank 0 is taken", "a size of 4, and the group's is 3"]
    reasons += [wrong, wrong, *["it gave no token"] * bool(options), "of the control protocol"]
    for (kind, _, text), reason in zip(errors, reasons, strict=True):
        assert kind == "CommError" and "turned this process away" in text and reason in text
        assert TOKEN not in text and "a guess" not in text


def test_of_two_that_ask_for_one_rank_before_the_group_forms_one_gets_it():
    with anycomm.invite(2) as invitation, apart.processes() as start:
        rivals = [start(member, invitation, 1) for _ in range(2)]
        apart.until(lambda: any(each.popen.poll() for each in rivals), "a refusal")
        loser, winner = sorted(rivals, key=lambda each: each.popen.poll() is None)
        assert "rank 1 is taken" in loser.output()
        assert str(invitation).partition("@")[0] not in loser.output()
        assert start(member, invitation, 0).value()[-1] == winner.value()[-1] == 3


def as_another_user(address):
    anycomm.connect  # noqa: B018 (that user may not read the package)
    import encodings.idna  # noqa: F401

    from anycomm.plugin._registry import registry

    registry()
    os.setuid(65534)
    return os._exit(0 if "another user's" in turned_away(address, 1, 2)[2] else 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="changing users needs root")
def test_without_a_token_another_user_is_turned_away():
    address = local()
    with apart.processes() as start:
        first = start(member, address, 0, 2)
        assert start(as_another_user, address).wait() == 0
        assert start(member, address, 1, 2).value()[-1] == first.value()[-1] == 3


def test_a_rank_that_does_not_come_is_named():
    with anycomm.invite(4) as invitation, apart.processes() as start:
        kind, missing, text = start(turned_away, invitation, 1, 4, {"timeout": 0.3}).value()
        assert (kind, missing) == ("CommTimeoutError", [0, 2, 3]) and "ranks 0, 2, 3 of 4" in text
    kind, missing, text = turned_away(local(), 1, 2, {"timeout": 0.1})
    assert (kind, missing) == ("CommTimeoutError", [0]) and "nothing listens" in text


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_rank_that_ends_while_it_waits_is_named(number):
    with anycomm.invite(3) as invitation, apart.processes() as start:
        pairs = [[start(turned_away, invitation, rank) for _ in range(2)] for rank in range(2)]
        for pair in pairs:  # once one is refused, the other is known to be waiting
            apart.until(lambda p=pair: any(each.popen.poll() == 0 for each in p), "a refusal")
        first, second = (next(p for p in pair if p.popen.poll() is None) for pair in pairs)
        os.kill(second.pid, number)
        assert first.value()[:2] == ("PeerLostError", [1])
        second.wait()


def test_another_programs_port_is_named_and_sent_nothing():
    with socket.create_server(("127.0.0.1", 0)) as other, apart.processes() as start:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        errors = start(at_a_taken_port, address).value()
        with other.accept()[0] as caller, contextlib.suppress(ConnectionResetError):
            assert caller.recv(1) == b""
    assert "rank 0 can't listen" in errors[0][2] and "taken by another program" in errors[1][2]


def at_a_taken_port(address):
    entrance_client.TAKEN_SECONDS = entrance_client.ATTEMPT_SECONDS = 0.1
    return [turned_away(address, rank, 2, {"timeout": 0.3, "token": TOKEN}) for rank in range(2)]


SECRET = "0123456789abcdef" * 2


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (("10.77.0.1:29400", 0, 2), {}, ValueError, "token= or ANYCOMM_TOKEN"),
        (("0.0.0.0:29400", 0, 2), {}, ValueError, "token= or ANYCOMM_TOKEN"),
        (("node1:29400",), {}, ValueError, "token= or ANYCOMM_TOKEN"),
        (("localhost", 0, 2), {}, ValueError, "host:port"),
        (("localhost:0", 0, 2), {}, ValueError, "host:port"),
        (("localhost:70000", 0, 2), {}, ValueError, "host:port"),
        ((f"{SECRET}@localhost", 0), {}, ValueError, "the whole of"),
        ((f"{SECRET[1:]}@localhost:1", 0), {}, ValueError, "the whole of"),
        ((f"{SECRET}@localhost:1", 0), {"token": SECRET}, ValueError, "leave token out"),
        ((("localhost", 1), 0, 2), {}, TypeError, "got a tuple"),
        (("localhost:1", 0), {}, ValueError, "give size"),
        (("localhost:1", 2, 2), {}, ValueError, "from 0 to 1"),
        (("localhost:1", -1, 2), {}, ValueError, "from 0 to 1"),
        (("localhost:1", "0", 2), {}, TypeError, "rank is an integer"),
        (("localhost:1", 0, 0), {}, ValueError, "size must be"),
        (("localhost:1", 0, 1 << 40), {}, ValueError, "size must be"),
        (("localhost:1", 0, 2), {"token": ""}, ValueError, "token is empty"),
        (("localhost:1", 0, 2), {"token": [SECRET]}, TypeError, "token is a string"),
        (("localhost:1", 0, 2), {"timeout": 0}, ValueError, "timeout"),
        (("localhost:1", 0, 2), {"backend": "mpi"}, anycomm.BackendUnavailableError, "launcher"),
    ],
)
def test_a_bad_argument_is_refused_at_once(arguments, options, error, words, monkeypatch):
    monkeypatch.delenv("ANYCOMM_TOKEN", raising=False)
    with pytest.raises(error, match=words) as raised:
        anycomm.connect(*arguments, **options)
    assert SECRET[1:] not in str(raised.value)


@pytest.mark.parametrize(
    ("size", "host", "error"),
    [
        (0, None, ValueError),
        (2.0, None, TypeError),
        (2, "192.0.2.1", ValueError),
        (2, 1, TypeError),
    ],
)
def test_a_bad_invitation_is_refused(size, host, error):
    with pytest.raises(error, match=r"size|host"):
        anycomm.invite(size, host=host)


def test_an_invitation_with_no_host_listens_on_loopback_and_leaves_nothing():
    code = "import anycomm, os; print(anycomm.invite(2)); os.system('ss -Hltn')"
    invitation, *listeners = ranks.command([sys.executable, "-c", code]).stdout.splitlines()
    place = invitation.partition("@")[2]
    port = place.rpartition(":")[2]
    assert [line.split()[3] for line in listeners if line.split()[3].endswith(f":{port}")] == [
        place
    ]
    assert place.startswith("127.0.0.1:")


def beside_torch(invitation, rank):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    world, before = dist.group.WORLD, dict(os.environ)
    totals = []
    for backend in ("torch-gloo", "paddle-gloo"):
        with anycomm.connect(invitation, rank, backend=backend, timeout=60) as comm:
            totals.append(comm.all_reduce(torch.tensor([rank + 1])).item())
            changed = set(before.items()) ^ set(os.environ.items())
            assert not changed, changed
    dist.barrier()
    assert dist.group.WORLD is world and dist.get_world_size() == 1
    return totals, sys.modules["paddle"].distributed.is_initialized()


@pytest.mark.slow
def test_the_gloo_backends_leave_the_environment_and_the_frameworks_groups_alone():
    with anycomm.invite(2) as invitation, apart.processes({"GLOO_SOCKET_IFNAME": "lo"}) as start:
        members = [start(beside_torch, invitation, rank) for rank in range(2)]
        assert [each.value() for each in members] == [([3, 3], False)] * 2
