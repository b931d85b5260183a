"""Builds a fault that names the ranks at fault, from what the ranks report to the hub."""

from collections.abc import Callable, Mapping

from anycomm._control.faults import Fault, name_ranks
from anycomm._control.protocol import CallDescription, RankState, Timeout, Wait

MOST_LINES = 12

States = Mapping[int, RankState]


def _by_text(texts: dict[int, str]) -> list[str]:
    """One line for each distinct text, headed by the ranks that gave it."""
    ranks: dict[str, list[int]] = {}
    for rank, text in texts.items():
        ranks.setdefault(text, []).append(rank)
    lines = [f"{name_ranks(alike)} {text}" for text, alike in ranks.items()]
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = [f"and {len(lines) - MOST_LINES} more"]
    return lines


def loss(ranks: list[int], reason: str, statuses: States) -> Fault:
    """Ranks are gone. `statuses` holds each rank's latest report of its calls."""
    last = {rank: f"last reported {statuses[rank]['last']}" for rank in ranks if rank in statuses}
    return Fault("lost", ranks, "; ".join([f"{name_ranks(ranks)} {reason}", *_by_text(last)]))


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
    by_signature: dict[int, list[int]] = {}
    for rank, call in calls.items():
        by_signature.setdefault(call["signature"], []).append(rank)
    largest = max(by_signature.values(), key=len, default=[])
    minority = [rank for rank in calls if rank not in largest]
    culprits = minority if minority and 2 * len(largest) > len(ranks) else ranks
    text = f"{what} differs: {', '.join(_by_text(texts))}{late}"
    return Fault("mismatch", culprits, text, unsettled=True)


class Stall:
    """Who waits for whom, when a call has timed out."""

    def __init__(
        self,
        answers: States,
        statuses: States,
        awaited: Callable[[Wait, States], list[int]],
    ) -> None:
        self._answers = answers
        self._states = {**statuses, **answers}
        self._awaited = awaited
        self._known: dict[object, list[int]] = {}

    def _awaits(self, rank: int, wait: Wait | None) -> list[int]:
        if wait is None:
            return []
        key = (wait["group"], wait["name"], wait["number"], *wait.get("peers", ()))
        if key not in self._known:
            self._known[key] = self._awaited(wait, self._states)
        return [peer for peer in self._known[key] if peer != rank]

    def _doing(self, rank: int) -> str:
        state = self._states.get(rank, {})
        last = state.get("last", "no call")
        if rank not in self._answers:
            return f"did not answer (holding the GIL, stopped or cut off); last reported {last}"
        if wait := state["wait"]:
            awaits = self._awaits(rank, wait)
            return f"waiting in {wait['text']}" + (f" for {name_ranks(awaits)}" if awaits else "")
        return f"busy outside anycomm; last made {last}"

    def fault(self, rank: int, report: Timeout) -> Fault:
        wait = report["wait"]
        missing = self._awaits(rank, wait)
        # Search the graph of waits breadth first. `reached` maps a rank to one that waits for it.
        reached = dict.fromkeys(missing, rank)
        queue = list(missing)
        for waiter in queue:
            for peer in self._awaits(waiter, self._answers.get(waiter, {}).get("wait")):
                if peer not in reached:
                    reached[peer] = waiter
                    queue.extend([peer] if peer != rank else [])
        head = f"rank {rank} timed out after {report['seconds']:g} s in {wait['text']}"
        if missing:
            head += f", waiting for {name_ranks(missing)}"
        else:
            others = [peer for peer in report["members"] if peer != rank]
            silent = [peer for peer in others if peer not in self._answers]
            reached = dict.fromkeys(silent or others or [rank], rank)
            head += ", although every rank had arrived"
        lines = _by_text({peer: self._doing(peer) for peer in sorted(reached) if peer != rank})
        if missing and rank in reached:
            cycle = [rank, reached[rank]]
            while cycle[-1] != rank:
                cycle.append(reached[cycle[-1]])
            path = " -> ".join(f"rank {peer}" for peer in reversed(cycle))
            lines.append(f"deadlock: the waits form a cycle, {path}")
        return Fault("timeout", sorted(reached), "\n  ".join([head, *lines]))
