"""The scheduling, verdict and report of `doctor --links`, against a simulated network."""

import itertools
import random
import runpy
import shlex

import pytest

import ranks
from anycomm.harness.doctor_links import hostlist, view
from anycomm.harness.doctor_links.report import Finding, Host, Loss, Report
from anycomm.harness.doctor_links.roster import TERMINATED, Roster
from anycomm.harness.doctor_links.survey import Reading, Survey, round_robin, tournament_rounds
from anycomm.plugin import Launch

_simulation = runpy.run_path(str(ranks.TESTS.parent / "benchmarks/link_rounds.py"))
Model, simulate, accused = (_simulation[name] for name in ("Model", "simulate", "accused"))
HOST_FAULTS = ("slow_senders", "slow_receivers", "delayed", "failing")


def text(report):
    return [line.plain for line in view.lines(report)]


@pytest.mark.parametrize("hosts", [2, 3, 4, 7, 16, 33])
def test_a_tournament_has_every_pair_once(hosts):
    rounds = [round_robin(hosts, number) for number in range(tournament_rounds(hosts))]
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(hosts), 2))
    assert all(len({*itertools.chain(*pairs)}) == hosts // 2 * 2 for pairs in rounds)


@pytest.mark.parametrize("hosts", [3, 4, 5, 17])
@pytest.mark.parametrize("fault", HOST_FAULTS)
def test_any_one_bad_host_is_named_alone(hosts, fault):
    for bad in range(hosts):
        report = simulate(Model(hosts, **{fault: {bad}}, seed=bad))
        assert (accused(report), report.undecided) == (({bad}, set()), [])
        assert report.exclude() == [f"node{bad:04}"]


def test_the_slow_direction_is_named():
    (host,) = simulate(Model(4, slow_receivers={1}, noise=0)).bad_hosts
    (link,) = simulate(Model(4, slow_links={(3, 1)}, noise=0)).bad_links
    assert host.detail == "receives 25.0 Gbit/s, against 100.0 Gbit/s"
    assert link.detail == "from node0003 25.0 Gbit/s, against 100.0 Gbit/s"


@pytest.mark.parametrize("hosts", [3, 4, 5])
@pytest.mark.parametrize("fault", ["slow_links", "cut_links"])
def test_any_one_bad_link_is_named_alone_by_default(hosts, fault):
    pairs = itertools.permutations if fault == "slow_links" else itertools.combinations
    for ends in pairs(range(hosts), 2):
        report = simulate(Model(hosts, **{fault: {ends}}))
        assert (accused(report), report.undecided) == ((set(), {tuple(sorted(ends))}), [])


@pytest.mark.parametrize("seed", range(40))
def test_half_the_hosts_may_be_bad_at_once(seed):
    chance = random.Random(seed)
    hosts = chance.choice([4, 5, 6, 9, 12])
    model = Model(hosts, seed=seed)
    for host in chance.sample(range(hosts), hosts // 2):
        getattr(model, chance.choice(HOST_FAULTS)).add(host)
    assert accused(simulate(model)) == (model.bad_hosts, set())


@pytest.mark.parametrize("hosts", [2, 3, 4, 9])
@pytest.mark.parametrize("noise", [0.6, 5])
def test_noise_names_nobody(hosts, noise):
    assert all(simulate(Model(hosts, noise=noise, seed=seed)).healthy for seed in range(15))


def under_growing_load(slow_link=None):
    """Everything takes three times as long from the last planned round on."""
    survey = Survey(4)
    for each in survey.rounds():
        for pair in each.pairs:
            factor = (3 if survey.rounds_taken >= 3 else 1) * (30 if pair == slow_link else 1)
            survey.record(pair, Reading(factor, factor, 30))
    return survey.verdict()


def test_load_that_comes_in_the_middle_names_nobody_and_hides_nothing():
    assert under_growing_load()[:4] == ({}, {}, {}, 0)
    assert under_growing_load().slow_factor == pytest.approx(3 * 1.75)
    assert [*under_growing_load((1, 3)).links] == [(1, 3)]


@pytest.mark.parametrize(("starved", "named"), [(0.9, []), (0.1, [0])])
def test_a_host_that_waits_for_a_core_is_not_slow(starved, named):
    survey = Survey(4)
    for each in survey.rounds():
        for pair in each.pairs:
            slow = 0 in pair
            survey.record(pair, Reading(1 + 14 * slow, 1, 30 + 3000 * slow), starved * slow)
    assert [*survey.verdict().hosts] == named


def test_a_slower_tier_of_the_network_is_not_a_set_of_bad_links():
    between_racks = {(a, b) for a, b in itertools.permutations(range(12), 2) if a // 3 != b // 3}
    assert simulate(Model(12, slow_links=between_racks, factor=2.5, noise=0.05)).healthy


def test_a_lost_host_leaves_no_stain_on_its_partner():
    survey = Survey(4)
    for each in survey.rounds():
        for pair in each.pairs:
            survey.record(pair, "timed out" if 2 in pair else Reading(1, 1, 30))
        survey.drop(2)
    assert (survey.verdict()[:4], survey.pairs_tested) == (({}, {}, {}, 0), 3)


@pytest.mark.parametrize("fault", ["slow_senders", "failing"])
def test_two_hosts_are_undecided(fault):
    report = simulate(Model(2, **{fault: {1}}))
    assert (accused(report), report.exclude(), report.status) == ((set(), set()), [], 1)
    assert "With two hosts, a bad host can't be told from a bad link." in text(report)


def test_a_fault_that_all_hosts_share_ends_the_rounds_and_excludes_nobody():
    report = simulate(Model(100, failing={*range(100)}), all_pairs=True)
    assert (report.rounds, report.bad_hosts, report.exclude(), report.status) == (6, [], [], 1)


def test_bad_links_that_share_a_host_cost_only_that_host():
    report = simulate(Model(8, slow_links={(2, 0), (2, 5), (7, 2)}))
    assert (len(report.bad_links), report.exclude()) == (3, ["node0002"])


def test_a_thousand_hosts_take_a_few_rounds_and_fit_a_screen():
    for _, model, all_pairs in _simulation["scenarios"](1024):
        if not all_pairs:
            report = simulate(model)
            assert accused(report) == (model.bad_hosts, model.bad_links)
            assert report.rounds <= 10
            assert sum(1 + len(line) // 100 for line in text(report)) <= 24
            assert "--all-pairs tests them all, in about 1,023 rounds" in "".join(text(report))


@pytest.mark.parametrize("hosts", [101, pytest.param(1024, marks=pytest.mark.slow)])
def test_all_pairs_take_about_a_round_a_host(hosts):
    report = simulate(Model(hosts, slow_links={(40, 7)}), all_pairs=True)
    assert (accused(report), report.pairs_tested) == ((set(), {(7, 40)}), report.pairs)
    assert report.rounds <= hosts + 30


@pytest.mark.parametrize(
    ("short", "names"),
    [
        ("gpu[07-09,12],login", ["gpu07", "gpu08", "gpu09", "gpu12", "login"]),
        ("n[8-9],n[10-11],r1n4", ["n8", "n9", "n10", "n11", "r1n4"]),
    ],
)
def test_hostlists(short, names):
    assert (hostlist.expand(short), hostlist.compress(names)) == (names, short)
    assert hostlist.expand("r[1-2]n[9-10]") == ["r1n9", "r1n10", "r2n9", "r2n10"]


def test_a_hosts_name_stays_text():
    name = "[bold]a; b"
    report = Report("env", [Host(name, [0])], bad_hosts=[Finding((0,), "dead", "rank 0 died")])
    assert shlex.split(text(report)[-1]) == ["srun", f"--exclude={name}"]


def roster_of(launcher, size, arrivals):
    """Each arrival is a rank's host, its node name and the number of ranks there."""
    roster = Roster(Launch(launcher, 0, size, None, None, None, ""), [], {})
    for rank, (name, node, ranks_here) in arrivals.items():
        roster.add(rank, name, {"name": name, "node": node, "ranks_here": ranks_here})
    roster.close(60)
    return roster


def losses(roster, interrupted=False):
    report = Report("", roster.hosts)
    roster.accuse(report, interrupted)
    return [(roster.hosts[each.hosts[0]].name, each.kind) for each in report.bad_hosts]


def test_a_node_name_that_was_copied_to_every_host_is_not_believed():
    roster = roster_of("mpich", 2, {0: ("a", "n1", 1), 1: ("b", "n1", 1)})
    assert [host.name for host in roster.hosts] == ["a", "b"]


def test_a_host_that_lacks_a_rank_is_named():
    roster = roster_of("torchrun", 4, {0: ("a", "", 1), 1: ("b", "", 2), 3: ("c", "", 1)})
    assert losses(roster) == [("b", "absent")]


def test_a_coordinator_that_nobody_reaches_accuses_itself(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", "n[1-4]")
    assert losses(roster_of("slurm", 4, {0: ("a", "n1", 1)})) == [("n1", "unreachable")]


def test_hosts_that_the_launcher_ended_are_not_accused():
    roster = roster_of("openmpi", 4, {rank: (name, "", 0) for rank, name in enumerate("abbc")})
    for rank, loss in {1: TERMINATED, 2: Loss("dead", ""), 3: TERMINATED}.items():
        roster.lose(rank, loss)
    assert losses(roster, interrupted=True) == [("b", "dead")]
    assert losses(roster) == [("b", "dead"), ("c", "dead")]
    roster.lose(0, Loss("failing", "its tester got the signal first"))
    assert losses(roster, interrupted=True) == [("b", "dead")]


@pytest.mark.parametrize(
    ("kind", "others", "waited", "superseded"),
    [
        ("unreachable", [2, 3], 10, False),
        ("unreachable", [], 10, True),
        ("unreachable", [], None, True),
        ("dead", [], 10, True),
        ("dead", [], None, False),
    ],
)
def test_a_standby_that_may_itself_be_cut_off_does_not_report(kind, others, waited, superseded):
    hosts = [Host(name, [rank]) for rank, name in enumerate("abcd")]
    roster = Roster(Launch("env", 1, 4, None, None, None, ""), hosts, {0: Loss(kind, "")})
    for rank in (1, *others):
        roster.add(rank, "", {"ranks_here": 0})
    roster.close(waited)
    assert roster.is_superseded() == superseded
