"""Builds a fault that names the ranks at fault, from what the ranks report to the hub."""

from collections.abc import Callable, Iterator, Mapping

from anycomm._control.faults import Fault, alike, list_ranks, name_ranks
from anycomm._control.protocol import CallDescription, RankState, Timeout, Wait
from anycomm._outline import describe_difference

MOST_PROCESSES = 5
"""Up to so many ranks get a line each, with their process. More share lines, without."""
MOST_CYCLE = 8

States = Mapping[int, RankState]


def _last_call(state: RankState, with_process: bool) -> str:
    process = f" ({state['process']})" if with_process and "process" in state else ""
    return state.get("last", "no call") + process


def loss(ranks: list[int], reason: str, statuses: States) -> Fault:
    """Ranks are gone. `statuses` holds each rank's latest report of its calls."""
    ranks, few = sorted(ranks), len(ranks) <= MOST_PROCESSES
    last = {
        rank: f"last reported {_last_call(statuses[rank], few)}"
        for rank in ranks
        if rank in statuses
    }
    lines = list_ranks(alike(last).items(), len(last))
    return Fault("lost", ranks, "; ".join([f"{name_ranks(ranks)} {reason}", *lines]))


def mismatch(
    ranks: list[int], lane: int, number: int, answers: Mapping[int, CallDescription]
) -> Fault:
    """The ranks' calls with this number differ. Those outside the majority are at fault."""
    calls = {rank: answer for rank, answer in sorted(answers.items()) if "call" in answer}
    texts = {rank: calls.get(rank, {}).get("call", "(its call is not known)") for rank in ranks}
    if lane < 0:
        what = f"call {number + 1}"
    else:
        what = f"message {number + 1} from rank {ranks[0]} to rank {ranks[1]}"
    early = all(answer["early"] for answer in answers.values())
    late = "" if early else f". Results since {what} are invalid."
    if refusals := {rank: why for rank, call in calls.items() if (why := call["refusal"])}:
        first = min(refusals)
        text = f"{name_ranks(refusals)} could not make {what}, {texts[first]}{late}"
        return Fault("remote", list(refusals), f"{text}\n{refusals[first]}", unsettled=True)
    by_signature = alike({rank: call["signature"] for rank, call in calls.items()})
    largest = max(by_signature.values(), key=len, default=[])
    minority = sorted(calls.keys() - largest)
    culprits = minority if minority and 2 * len(largest) > len(ranks) else ranks
    # If not all calls fit, show one of the commonest kind and then those that differ from it.
    by_text = alike({rank: texts[rank] for rank in (*largest[:1], *minority, *ranks)})
    text = f"{what} differs: {', '.join(list_ranks(by_text.items(), len(texts)))}{late}"
    return Fault("mismatch", culprits, text, unsettled=True)


def containers_that_differ(answers: Mapping[int, CallDescription]) -> list[int]:
    """A rank with the commonest of the calls on containers, and one with another; or none."""
    calls = {rank: call["signature"] for rank, call in sorted(answers.items()) if "outline" in call}
    kinds = sorted(alike(calls).values(), key=len, reverse=True)
    refused = any(call.get("refusal") for call in answers.values())
    return [kinds[0][0], kinds[1][0]] if len(kinds) > 1 and not refused else []


def with_first_leaf(fault: Fault, pair: list[int], answers: Mapping[int, CallDescription]) -> Fault:
    ours, theirs = (answers.get(rank, {}).get("outline") for rank in pair)
    if not (ours and theirs):
        return fault
    line = describe_difference(ours, theirs, f"on rank {pair[0]}", f"on rank {pair[1]}")
    return fault._replace(text=fault.text + line)


def _identity(wait: Wait) -> tuple[object, ...]:
    """Equal for waits that await the same ranks."""
    return wait["group"], wait["name"], *wait.get("peers", [None, wait["number"]])


class Stall:
    """Who waits for whom, when a call has timed out. Its work is linear in the number of ranks,
    since the many that wait in one call are dealt with together."""

    def __init__(
        self,
        answers: States,
        statuses: States,
        awaited: Callable[[Wait, States], list[int]],
    ) -> None:
        self._answers = answers
        self._states = {**statuses, **answers}
        self._awaited = awaited
        self._waits = {rank: wait for rank, state in answers.items() if (wait := state.get("wait"))}

    def _awaits(self, ranks: list[int], wait: Wait) -> list[int]:
        """The other ranks that these wait for."""
        return sorted(set(self._awaited(wait, self._states)).difference(ranks))

    def _search(self, rank: int, missing: list[int]) -> dict[int, int]:
        """Follow the waits breadth first. Maps each rank reached to one that waits for it."""
        reached = dict.fromkeys(missing, rank)
        queue = list(missing)
        # A wait in a group's call awaits every rank that a wait in an earlier call does.
        latest: dict[object, int] = {}
        for waiter in queue:
            if (wait := self._waits.get(waiter)) is None:
                continue
            kind = wait["group"], wait["name"], *wait.get("peers", ())
            if kind in latest and wait["number"] <= latest[kind]:
                continue
            latest[kind] = wait["number"]
            for peer in self._awaited(wait, self._states):
                if peer not in reached:
                    reached[peer] = waiter
                    queue.extend([peer] if peer != rank else [])
        return reached

    def _not_waiting(self, ranks: list[int]) -> dict[str, list[int]]:
        def doing(rank: int) -> str:
            last = _last_call(self._states.get(rank, {}), len(ranks) <= MOST_PROCESSES)
            if rank in self._answers:
                return f"busy outside anycomm; last made {last}"
            return f"did not answer (holding the GIL, stopped or cut off); last reported {last}"

        return alike({rank: doing(rank) for rank in ranks})

    def _doings(self, ranks: list[int]) -> Iterator[tuple[str, list[int]]]:
        yield from self._not_waiting([rank for rank in ranks if rank not in self._waits]).items()
        waits = {rank: self._waits[rank] for rank in ranks if rank in self._waits}
        for together in alike({r: (w["text"], _identity(w)) for r, w in waits.items()}).values():
            wait = waits[together[0]]
            awaits = self._awaits(together, wait)
            whom = f" for {name_ranks(awaits)}" if awaits else ""
            yield f"waiting in {wait['text']}{whom}", together

    def fault(self, rank: int, report: Timeout, members: list[int]) -> Fault:
        """`rank` has timed out in a call on the communicator of `members`."""
        wait = report["wait"]
        missing = self._awaits([rank], wait)
        reached = self._search(rank, missing)
        head = f"rank {rank} timed out after {report['seconds']:g} s in {wait['text']}"
        if missing:
            head += f", waiting for {name_ranks(missing)}"
        else:
            others = [peer for peer in members if peer != rank]
            silent = [peer for peer in others if peer not in self._answers]
            reached = dict.fromkeys(silent or others or [rank], rank)
            head += ", although every rank had arrived"
        # Those that wait for nobody are the cause, and the silent among them the likeliest.
        ranks = sorted(reached, key=lambda peer: (peer in self._waits, peer in self._answers))
        shown = [peer for peer in ranks if peer != rank]
        lines = list_ranks(self._doings(shown), len(shown))
        if missing and rank in reached:
            lines.append(f"deadlock: the waits form a cycle{_cycle(rank, reached)}")
        return Fault("timeout", ranks, "\n  ".join([head, *lines]))


def _cycle(rank: int, waiters: Mapping[int, int]) -> str:
    cycle = [rank, waiters[rank]]
    while cycle[-1] != rank:
        cycle.append(waiters[cycle[-1]])
    steps, length = [f"rank {peer}" for peer in reversed(cycle)], len(cycle) - 1
    if length <= MOST_CYCLE:
        return f", {' -> '.join(steps)}"
    return f" of {length} ranks, {' -> '.join([*steps[:3], '...', *steps[-2:]])}"
