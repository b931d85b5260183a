"""Everything that can be benchmarked: the shared table of operations, and the rows beyond it."""

from collections.abc import Callable
from dataclasses import dataclass

from anycomm.harness.bench._collectives import Barrier, Collective, Uneven, has_in_place
from anycomm.harness.bench._messages import Link, PingPong, PipelineStep, Windowed
from anycomm.harness.bench._objects import ObjectCollective, ObjectPingPong
from anycomm.harness.bench._task import Spec, Task
from anycomm.harness.operations import OPERATIONS, Operation


@dataclass(frozen=True)
class Row:
    name: str
    task: Callable[[Spec], Task]
    like: Operation = OPERATIONS["sendrecv"]
    """The fixed-shape operation whose S, bus factor, root and reduction it shares."""
    copies: int = 1
    """How many times over it holds that operation's buffers."""
    two_ranks: bool = False
    """It runs between the first rank and the last, while the others sit out."""
    windowed: bool = False
    sized: bool = True

    @property
    def fixed_shape(self) -> bool:
        return self.name in OPERATIONS

    @property
    def queues(self) -> bool:
        """Whether it takes `async_op`."""
        return self.fixed_shape or self.name == "barrier"

    def placements(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        """The wanted values of `in_place`, or the one form that the operation has."""
        if not self.fixed_shape or not has_in_place(self.like):
            return (False,)
        return (True,) if self.like.in_place else wanted

    def blocks_held(self, ranks: int) -> int:
        stacked = (self.like.stacked_input, self.like.stacked_output)
        return self.copies * sum(ranks if stack else 1 for stack in stacked)


_ROWS = (
    *(Row(name, Collective, operation) for name, operation in OPERATIONS.items()),
    Row("barrier", Barrier, sized=False),
    Row("all_gather_v", Uneven, OPERATIONS["all_gather"], copies=2),
    Row("all_to_all_v", Uneven, OPERATIONS["all_to_all"], copies=2),
    *(
        Row(f"{name}_object", ObjectCollective, OPERATIONS[name], copies=2)
        for name in ("all_gather", "broadcast", "gather", "scatter")
    ),
    Row("pingpong", PingPong, two_ranks=True),
    Row("pingpong_object", ObjectPingPong, copies=2, two_ranks=True),
    Row("bandwidth", Windowed, two_ranks=True, windowed=True),
    Row("bibandwidth", Windowed, two_ranks=True, windowed=True),
    Row("matrix", Link),
    Row("pipeline", PipelineStep, copies=2),
)

CATALOG = {row.name: row for row in _ROWS}


def bus_factor(op: str, ranks: int) -> float:
    """busbw over algbw. Raises KeyError for an unknown operation."""
    return CATALOG[op].like.bus_factor(ranks)


def bandwidths(op: str, ranks: int, nbytes: int, time_us: float) -> tuple[float, float]:
    """algbw and busbw, in decimal GB/s."""
    algbw = nbytes / time_us / 1000
    return algbw, algbw * bus_factor(op, ranks)
