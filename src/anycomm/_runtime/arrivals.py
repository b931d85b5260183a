"""Chooses how `probe` sees a waiting message. Where the channel can't show it, the hub does."""

from anycomm._control.protocol import Message, Probing, Sent
from anycomm._core.arrivals import Arrivals
from anycomm._core.checker import Checker
from anycomm._core.compiled_driver import ChannelArrivals, CompiledDriver
from anycomm._core.in_band import WireArrivals
from anycomm._core.shared_check import OfferedArrivals, SharedChecker
from anycomm._runtime.health import GroupHealth


class HubArrivals(Arrivals):
    """Once a rank has probed for a peer, that peer tells it its count of messages at every send."""

    def __init__(self, group: GroupHealth) -> None:
        self._group = group
        self._asked = {group.rank}  # by the calling threads; asking twice is harmless
        self._counts: dict[int, int] = {}  # written by the monitor thread, under `news`
        self._has_news = False  # since the last sleep; under `news`

    def ask(self, peers: list[int]) -> None:
        group = self._group
        if new := [peer for peer in peers if peer not in self._asked]:
            group.job.send(Probing(t="probing", group=group.key, rank=group.rank, peers=new))
            self._asked.update(new)

    def has_message(self, peer: int, number: int) -> bool:
        return self._counts.get(peer, 0) > number

    def sleep(self, seconds: float) -> bool:
        with self._group.news:
            if not self._has_news:
                self._group.news.wait(seconds)
            self._has_news = False
        return True

    def tell(self, peer: int, count: int) -> None:
        group = self._group
        group.job.send(Sent(t="sent", group=group.key, rank=group.rank, peer=peer, count=count))

    def receive(self, message: Message) -> None:
        """On the monitor thread, under `news`."""
        rank = message["rank"]
        if message["t"] == "sent":
            self._counts[rank] = max(self._counts.get(rank, 0), message["count"])
            self._has_news = True
            return
        self.probers.add(rank)
        for peer, sent, _ in self._group.executor.log.message_counts():
            if peer == rank and sent:
                self.tell(rank, sent)


def arrivals_for(group: GroupHealth, checker: Checker) -> Arrivals:
    driver = group.drivers[0]
    if group.size == 1:
        return Arrivals()
    if isinstance(driver, CompiledDriver):
        return ChannelArrivals(driver)
    if isinstance(checker, SharedChecker):
        return OfferedArrivals(checker)
    return WireArrivals(driver, group) if WireArrivals.can_watch(driver) else HubArrivals(group)
