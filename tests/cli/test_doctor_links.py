"""`doctor --links` on hosts made of network namespaces, with real faults."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import launched
import ranks
from cluster.slurm import slurm_cluster
from hosts import ADDRESSES, CABLE, NAMES, PORT, cluster

LINKS = ["-m", "anycomm", "doctor", "--links"]
FOUR = [0, 1, 2, 3]
SLOW = "20mbit"  # far below what even an overloaded machine reaches
slow = pytest.mark.slow


class Run:
    def __init__(self, hosts, job):
        self._hosts, self.job = hosts, job

    def processes(self, host):
        """The job's, on that host."""
        network = self._hosts.shell(host, "readlink /proc/self/ns/net").strip()
        found = []
        for pid in ranks.tagged(f"ANYCOMM_TEST_FOLDER={self.job.folder}"):
            with contextlib.suppress(OSError):
                found += [pid] * (os.readlink(f"/proc/{pid}/ns/net") == network)
        return found

    def signal(self, host, number):
        for pid in self.processes(host):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def await_transfers(self, host):
        before = self._hosts.sent_bytes(host)
        self.await_that(lambda: self._hosts.sent_bytes(host) > before + (8 << 20))

    def await_that(self, condition):
        limit = time.monotonic() + 150
        while not condition():
            assert time.monotonic() < limit, self.job.output()
            time.sleep(0.02)

    def finish(self, stopped=None):
        """The report. The `stopped` process is killed once the others have ended."""
        for process in self.job.processes:
            if process is not stopped:
                process.wait(150)
        if stopped:
            self.signal(self.job.processes.index(stopped), signal.SIGKILL)
        self.statuses, self.output = self.job.wait(), self.job.output()
        print(self.output)
        return json.loads((self._hosts.folder / "links.json").read_text())


@contextlib.contextmanager
def started(hosts, launchers, *options):
    file = hosts.folder / "links.json"
    file.unlink(missing_ok=True)
    with launched.commands(
        [[*each, *LINKS, "--json", file, *options] for each in launchers]
    ) as job:
        yield Run(hosts, job)


def examine(hosts, launchers, *options):
    with started(hosts, launchers, *options) as run:
        return run.finish(), run


def named(report):
    groups = ("bad_hosts", "bad_links", "undecided")
    found = {key: [(*each["hosts"], each["kind"]) for each in report[key]] for key in groups}
    return {key: findings for key, findings in found.items() if findings}


def shape_link(hosts, source, destination):
    """Slow what one host sends to one other."""
    hosts.shell(
        source,
        f"tc qdisc add dev {CABLE} root handle 1: htb; "
        f"tc class add dev {CABLE} parent 1: classid 1:1 htb rate {SLOW} quantum 60000; "
        f"tc filter add dev {CABLE} parent 1: protocol ip u32 "
        f"match ip dst {ADDRESSES[destination]} flowid 1:1",
    )


def cut(hosts, host):
    hosts.shell(host, f"ip link set {CABLE} down")


def under_slurm(hosts, places):
    """Simulated: the variables that srun sets, on nodes whose names differ from the hosts'."""
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": len(places)}
    step["SLURM_STEP_NODELIST"] = f"node[1-{max(places) + 1}]"
    for host in hosts:
        nodes = "".join(f"{ADDRESSES[other]} node{other + 1}\\n" for other in hosts)
        hosts.shell(host, f"printf '{nodes}' >> /etc/hosts")
    lines = []
    for rank, host in enumerate(places):
        task = {"SLURM_PROCID": rank, "SLURM_LOCALID": places[:rank].count(host)}
        task["SLURMD_NODENAME"] = f"node{host + 1}"
        lines.append([*hosts.on(host), *launched.python(**step, **task)])
    return lines


@pytest.fixture
def four():
    with cluster(4) as hosts:
        yield hosts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--all-pairs"], "--all-pairs needs --links"),
        (["--links", "--backend", "mpi,torch-gloo"], "give --backend one name"),
        (["--links", "--backend", "shm"], "reaches other hosts, not shm"),
    ],
)
def test_bad_usage(options, message):
    job = {"RANK": "0", "WORLD_SIZE": "2", "ANYCOMM_JOB": "links"}
    done = ranks.command([sys.executable, *LINKS[:-1], *options], env=job)
    assert done.returncode == 2
    assert message in done.stderr


def test_one_host_has_no_links():
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": launched.free_port()}
    with launched.commands([[*launched.python(RANK=r, **job), *LINKS] for r in range(2)]) as done:
        assert done.wait() == [0, 0], done.output()
        assert done.output().count("One host has no links to test") == 1


@slow
def test_three_uneven_and_interleaved_hosts_under_mpirun():
    with cluster(3) as hosts:
        report, run = examine(hosts, hosts.mpirun([0, 1, 2, 0]))
        assert all(hosts.sent_bytes(host) > 1 << 20 for host in hosts)
    assert (report["backend"], report["pairs_tested"], run.statuses) == ("mpi", 3, [0])
    assert [host["ranks"] for host in report["hosts"]] == [[0, 3], [1], [2]]
    assert run.output.count("No bad host or link was found.") == 1


@slow
@pytest.mark.parametrize("backend", ["mpi", "torch-gloo"])
def test_ten_healthy_runs_name_nobody(four, backend):
    for _ in range(10):
        report, run = examine(four, four.job(backend, FOUR), "--backend", backend)
        assert (named(report), report["exclude"], report["pairs_tested"]) == ({}, [], 6)
        assert report["healthy"] and not any(run.statuses)


@slow
@pytest.mark.parametrize("backend", ["mpi", "torch-gloo", "paddle-gloo"])
def test_a_slowed_host(four, backend):
    four.shape(2, SLOW)
    report, run = examine(four, four.job(backend, [0, 1, 2, 3, 2]), "--backend", backend)
    assert named(report) == {"bad_hosts": [("gamma", "slow")]}
    assert (report["backend"], report["exclude"], {*run.statuses}) == (backend, ["gamma"], {1})
    assert "gamma: slow: sends" in run.output
    assert run.output.count("srun --exclude=gamma\n") == 1


@slow
@pytest.mark.parametrize("backend", ["mpi", "torch-gloo"])
def test_a_slowed_link(four, backend):
    shape_link(four, 3, 1)
    report, _ = examine(four, four.job(backend, FOUR), "--backend", backend)
    assert named(report) == {"bad_links": [("beta", "delta", "slow")]}
    assert "from delta" in report["bad_links"][0]["detail"]


@slow
def test_several_faults_at_once_on_an_odd_number_of_hosts():
    with cluster(5) as hosts:
        hosts.shape(0, SLOW)
        hosts.shape(3, SLOW)
        shape_link(hosts, 1, 4)
        report, _ = examine(hosts, hosts.mpirun([0, 1, 2, 3, 4]))
    slow_hosts = [("alpha", "slow"), ("delta", "slow")]
    assert named(report) == {"bad_hosts": slow_hosts, "bad_links": [("beta", "epsilon", "slow")]}
    assert report["exclude"] == ["alpha", "delta", "epsilon"]


@slow
def test_two_hosts_cannot_tell_a_host_from_a_link():
    with cluster(2) as hosts:
        hosts.shape(1, SLOW)
        report, run = examine(hosts, hosts.plain([0, 1]))
    assert (named(report), report["exclude"]) == ({"undecided": [("alpha", "beta", "slow")]}, [])
    assert "With two hosts, a bad host can't be told from a bad link." in run.output


@slow
def test_a_cut_link(four):
    four.shell(1, f"ip route add blackhole {ADDRESSES[3]}")
    report, _ = examine(four, four.plain(FOUR))
    assert named(report) == {"bad_links": [("beta", "delta", "failing")]}


@slow
def test_a_host_whose_library_hangs_though_its_rank_answers(four):
    """Gloo has a network of its own, on which one host is deaf."""
    for host in four:
        four.shell(
            host,
            f"ip link add data up link {CABLE} type macvlan mode bridge; "
            f"ip address add 10.78.0.{host + 1}/24 dev data",
        )
    four.shell(2, "ip route add blackhole 10.78.0.0/25")
    report, _ = examine(four, four.plain(FOUR, GLOO_SOCKET_IFNAME="data"))
    assert named(report) == {"bad_hosts": [("gamma", "failing")]}
    assert report["pairs_tested"] == 6


@slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("kind", ["dead", "hung", "unreachable"])
def test_a_host_is_lost_in_the_middle(four, kind, victim):
    with started(four, four.plain(FOUR)) as run:
        run.await_transfers(victim)
        if kind == "unreachable":
            cut(four, victim)
        else:
            run.signal(victim, signal.SIGKILL if kind == "dead" else signal.SIGSTOP)
        report = run.finish(stopped=run.job.processes[victim] if kind == "hung" else None)
    assert named(report) == {"bad_hosts": [(NAMES[victim], kind)]}
    assert all(host["send_gbit_s"] for host in report["hosts"] if host["name"] != NAMES[victim])
    assert [status for host, status in enumerate(run.statuses) if host != victim] == [1] * 3


@slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("kind", ["dead", "hung"])
def test_a_rank_is_lost_under_mpirun(four, kind, victim):
    with started(four, four.mpirun(FOUR)) as run:
        run.await_transfers(victim)
        for pid in run.processes(victim):
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text().startswith("python"):
                    os.kill(pid, signal.SIGKILL if kind == "dead" else signal.SIGSTOP)
        report = run.finish()
        run.signal(victim, signal.SIGKILL)  # a stopped hub
    assert named(report) == {"bad_hosts": [(NAMES[victim], kind)]}
    assert run.statuses != [0]


@slow
def test_a_host_is_cut_off_under_mpirun(four):
    with started(four, four.mpirun(FOUR)) as run:
        run.await_transfers(2)
        cut(four, 2)
        run.await_that(lambda: "srun --exclude" in run.job.output())
        four.shell(2, f"ip link set {CABLE} up")  # mpirun itself waits for its daemon there
        report = run.finish()
    assert named(report) == {"bad_hosts": [("gamma", "unreachable")]}


@slow
def test_a_rank_that_hangs_at_the_start_is_named_under_mpirun_with_an_address(four):
    (line,) = four.mpirun([0, 1, 2, 2])
    hang = 'test $OMPI_COMM_WORLD_RANK = 3 && exec sleep 300; exec "$@"'
    address = ["-x", f"ANYCOMM_ADDR={ADDRESSES[0]}:{PORT}"]
    launcher = [*line[:-1], *address, "sh", "-c", hang, "sh", line[-1]]
    report, _ = examine(four, [launcher], "--timeout", 30)
    assert (named(report), report["absent_ranks"]) == ({"bad_hosts": [("gamma", "absent")]}, [3])
    assert (report["backend"], report["pairs_tested"]) == ("torch-gloo", 1)


@slow
@pytest.mark.parametrize("victim", [0, 2])
def test_slurm_names_a_node_that_is_cut_off_from_the_start(four, victim):
    lines = under_slurm(four, [0, 0, 1, 2, 3])
    cut(four, victim)
    report, run = examine(four, lines, "--timeout", 30)
    assert report["exclude"] == [f"node{victim + 1}"]
    assert (report["pairs_tested"], {*run.statuses}) == (3, {1})


@slow
@pytest.mark.parametrize(("plugin", "backend"), [("none", "torch-gloo"), ("pmix", "mpi")])
def test_a_real_srun_takes_the_list(plugin, backend):
    with slurm_cluster(3) as slurm:
        slurm.hosts.shape(1, SLOW)
        flags = ["--no-kill", "--wait=60", "--nodes=3", "--ntasks=4", "--distribution=cyclic"]
        report, run = examine(
            slurm.hosts, [[*slurm.srun(*flags, f"--mpi={plugin}"), sys.executable]]
        )
        assert (named(report), run.statuses) == ({"bad_hosts": [("beta", "slow")]}, [1])
        assert (report["launcher"], report["backend"]) == ("slurm", backend)
        (advice,) = re.findall(r"^srun (--exclude=.*)", run.output, re.M)
        rest = ranks.command([*slurm.srun(advice, "--nodes=2"), "hostname"])
    assert sorted(rest.stdout.split()) == ["alpha", "gamma"]


@slow
def test_plain_variables_give_only_the_ranks_of_a_host_that_never_came(four):
    cut(four, 2)
    report, run = examine(four, four.plain(FOUR), "--timeout", 30)
    assert (named(report), report["absent_ranks"], report["pairs_tested"]) == ({}, [2], 3)
    assert "gamma has no contact with rank 0's host" in run.output
    assert run.statuses == [1] * 4


@slow
def test_under_torchrun():
    with cluster(3) as hosts:
        hosts.shape(2, SLOW)
        meet = ["--nnodes", 3, "--master-addr", ADDRESSES[0], "--master-port", PORT]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *meet]
        lines = [
            [*hosts.on(h), *torchrun, "--node-rank", h, "--nproc-per-node", 1 + (h == 1)]
            for h in hosts
        ]
        report, _ = examine(hosts, lines)
    assert (named(report), report["launcher"]) == ({"bad_hosts": [("gamma", "slow")]}, "torchrun")


@slow
def test_a_plugin_on_hosts_that_share_no_subnet_and_know_no_names():
    with cluster(3) as hosts:
        for host in hosts:
            hosts.shell(
                host,
                f"echo 127.0.0.1 localhost > /etc/hosts; ip address flush dev {CABLE}; "
                f"ip address add {ADDRESSES[host]}/32 dev {CABLE}; "
                f"ip route add 10.77.0.0/24 dev {CABLE}",
            )
        example = ranks.TESTS.parent / "plugins/example"
        record = hosts.folder / "example-1.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Name: example\nVersion: 1\n")
        (record / "entry_points.txt").write_text("[anycomm]\nzmq = anycomm_zmq\n")
        lines = hosts.plain([0, 1, 2], ADDRESSES[0], PYTHONPATH=f"{example}:{hosts.folder}")
        report, _ = examine(hosts, lines, "--backend", "zmq")
    assert (report["healthy"], report["backend"], report["pairs_tested"]) == (True, "zmq", 3)


@slow
@pytest.mark.skipif(not shutil.which("wirefilter"), reason="needs vde-switch and vde-wirefilter")
def test_a_delayed_host(four):
    """The host's address moves to a tap device, which wirefilter joins to the cable."""
    four.shell(
        1,
        f"ip address flush dev {CABLE}; ip link add outer up type bridge; "
        "ip tuntap add near mode tap; ip tuntap add far mode tap; ip link set near up; "
        f"ip link set far up master outer; ip link set {CABLE} master outer; "
        f"ip address add {ADDRESSES[1]}/24 dev near",
    )
    hub = four.folder / "vde"
    with contextlib.ExitStack() as stack:
        for line in (
            ["vde_switch", "--hub", "--tap", "near", "--sock", hub],
            ["wirefilter", "-v", f"{hub}:tap://far", "-d", "10"],
        ):
            quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            stack.callback(
                stack.enter_context(subprocess.Popen([*four.on(1), *line], **quiet)).kill
            )
            limit = time.monotonic() + 30
            while not (hub / "ctl").exists() and time.monotonic() < limit:
                time.sleep(0.02)
        report, _ = examine(four, four.plain(FOUR))
    assert named(report) == {"bad_hosts": [("beta", "slow")]}
    assert "round trip" in report["bad_hosts"][0]["detail"]
    assert report["hosts"][1]["round_trip_us"] > 15_000
