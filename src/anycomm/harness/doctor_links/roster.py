"""Which ranks have come, which hosts they make up, and which of those are lost."""

import os
from collections import defaultdict

from anycomm.harness.doctor_links import hostlist
from anycomm.harness.doctor_links.messages import Arrival
from anycomm.harness.doctor_links.report import Finding, Host, Loss, Report
from anycomm.plugin import Launch

TERMINATED = Loss("dead", "ended by SIGTERM")
GAVE_UP = Loss("unreachable", "it heard nothing from the coordinator")
_UNSEEN = ("unreachable", "absent")  # the fault may lie with the host that reports these


def slurm_nodes() -> list[str]:
    return hostlist.expand(os.environ.get("SLURM_STEP_NODELIST", ""))


class Roster:
    """A standby starts with the `hosts` that it was told of, and the coordinators' `losses`."""

    def __init__(self, launch: Launch, hosts: list[Host], losses: dict[int, Loss]) -> None:
        self._launch, self.hosts, self.losses = launch, hosts, losses
        self.arrivals: dict[int, Arrival] = {}
        self._keys: dict[int, str] = {}
        self._absent_hosts: dict[int, Loss] = {}
        self._absent_ranks: list[int] = []
        known = [rank for number in self.present() for rank in hosts[number].ranks]
        self.awaited = set(known if hosts else range(launch.size))

    def add(self, rank: int, host_key: str, arrival: Arrival) -> None:
        self.arrivals[rank], self._keys[rank] = arrival, host_key
        self.awaited.discard(rank)

    def lose(self, rank: int, loss: Loss) -> None:
        self.losses.setdefault(rank, loss)

    def close(self, waited: float | None) -> None:
        """Make up the hosts. Who has not come is absent, unless the wait was cut short."""
        inherited = bool(self.hosts)
        self.hosts = self.hosts or self._group()
        if waited is None:
            return
        within = f"within {waited:g} s"
        for number, (_, ranks) in enumerate(self.hosts):
            came = [rank for rank in ranks if rank in self.arrivals]
            if inherited and len(came) < len(ranks):
                self._absent_hosts[number] = Loss("absent", f"did not reach the standby {within}")
            elif self.awaited and len(came) < (due := self.arrivals[came[0]]["ranks_here"]):
                detail = f"only {len(came)} of its {due} ranks arrived {within}"
                self._absent_hosts[number] = Loss("absent", detail)
        placed = {rank for host in self.hosts for rank in host.ranks}
        self._absent_ranks = [rank for rank in range(self._launch.size) if rank not in placed]
        names, nodes = {host.name for host in self.hosts}, slurm_nodes()
        if self._absent_ranks and self._launch.launcher in ("slurm", "torchrun"):
            for node in nodes if names <= set(nodes) else ():
                if node not in names:
                    self._absent_hosts[len(self.hosts)] = Loss("absent", f"did not arrive {within}")
                    self.hosts.append(Host(node, []))

    def _group(self) -> list[Host]:
        ranks = defaultdict(list)
        for rank in sorted(self.arrivals):
            ranks[self._keys[rank]].append(rank)
        firsts = [self.arrivals[there[0]] for there in ranks.values()]
        # Some launchers copy the first host's variables to the others.
        own = self._launch.launcher == "slurm" or len({f["node"] for f in firsts}) == len(firsts)
        names = [(first["node"] if own else "") or first["name"] for first in firsts]
        return list(map(Host, names, ranks.values()))

    def lost(self, interrupted: bool = False) -> dict[int, Loss]:
        """By host. If the launcher is ending the job, its signal is no rank's fault, and nor is a
        tester that it killed."""
        lost = dict(self._absent_hosts)
        for number, host in enumerate(self.hosts) if self.losses else ():
            losses = [self.losses[rank] for rank in host.ranks if rank in self.losses]
            if own := [loss for loss in losses if loss != TERMINATED and loss.kind != "failing"]:
                lost[number] = own[0]
            elif losses and not interrupted:
                lost[number] = losses[0]
        return dict(sorted(lost.items()))

    def present(self) -> list[int]:
        lost = self.lost()
        return [number for number in range(len(self.hosts)) if number not in lost]

    def is_superseded(self) -> bool:
        """Whether another coordinator may speak for the job: half the hosts have gone over to it,
        or this is a standby that sees fewer hosts than it misses."""
        losses, present = self.lost().values(), self.present()
        if 2 * sum(loss == GAVE_UP for loss in losses) >= max(len(self.hosts), 1):
            return True
        if self._launch.rank == 0:
            return False
        unseen = sum(loss.kind in _UNSEEN for loss in losses)
        # A signal may have cut the wait short. Those still to come count only if others are unseen.
        late = sum(self.hosts[number].ranks[0] not in self.arrivals for number in present)
        return unseen > 0 and unseen + late > len(present) - late

    def accuse(self, report: Report, interrupted: bool) -> None:
        """Add the lost hosts to a report. If no other host is in sight, suspect this one."""
        lost = self.lost(interrupted)
        report.absent_ranks = self._absent_ranks
        others = [n for n, host in enumerate(self.hosts) if self._launch.rank not in host.ranks]
        if len(others) < len(self.hosts) and all(
            number in lost and lost[number].kind in _UNSEEN for number in others
        ):
            (own,) = set(range(len(self.hosts))).difference(others)
            # Where hosts have no names until they arrive, guess that they are alike in size.
            several = len(self._absent_ranks) > len(self.hosts[own].ranks) and not others
            if len(others) > 1 or several:
                report.bad_hosts.append(Finding((own,), "unreachable", "no other host reaches it"))
                return
            if others:
                pair = tuple(sorted([own, *others]))
                report.undecided.append(Finding(pair, "unreachable", "neither reaches the other"))
                return
        report.bad_hosts += [Finding((number,), *loss) for number, loss in lost.items()]
