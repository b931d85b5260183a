"""Gives a started group its Communicator."""

from anycomm._core.arguments import check_timeout
from anycomm._core.call_log import Call
from anycomm._core.communicator import Communicator
from anycomm._core.embedded import Embedded
from anycomm._errors import BackendUnavailableError
from anycomm._objects.transfer import ObjectCalls
from anycomm._runtime import shutdown, startup
from anycomm._runtime.group import Group
from anycomm._runtime.rebuild import Rebuilding


def communicator(group: Group) -> Communicator:
    return Communicator(group.executor, ObjectCalls(group.executor), Lifecycle(group))


class Lifecycle:
    """What a Communicator leaves to the runtime."""

    def __init__(self, group: Group) -> None:
        job = group.job
        self.group, self.backend, self.local_rank = group, group.name, job.local_rank
        self.can_rebuild = not (group.key or job.needs_mpirun)
        self._rebuilding: Rebuilding | None = None  # one that has failed, and may be taken up again

    @property
    def previous_ranks(self) -> tuple[int | None, ...]:
        group = self.group
        return (None if group.key else group.job.previous_ranks) or tuple(range(group.size))

    def close(self, timeout: float | None) -> None:
        self._stop_rebuilding()
        shutdown.close(self.group, timeout)

    def leave(self, error: BaseException | None) -> None:
        self._stop_rebuilding()
        shutdown.leave(self.group, error)

    def abort(self, reason: object) -> None:
        self.group.abort(f"rank {self.group.job.rank} aborted: {reason}")
        self.group.raised = True

    def split(
        self, call: Call | str, color: int | None, key: int, timeout: float | None, channels: int
    ) -> Communicator | None:
        child = startup.split(self.group, call, color, key, timeout, channels)
        return None if child is None else communicator(child)

    def refusal_to_rebuild(self) -> Exception:
        if self.group.job.needs_mpirun:
            return BackendUnavailableError(
                f"backend {self.backend!r} can't rebuild: an MPI launcher ends the whole job when "
                "a rank dies; use shm or a Gloo backend, under `anycomm run --restarts` or connect"
            )
        return ValueError(
            "a communicator from split can't be rebuilt; rebuild the one that it came from, and "
            "split that again"
        )

    def rebuild(
        self, min_size: int, timeout: float | None, began: float, told: bool
    ) -> Communicator | None:
        """None if nothing is to change. `told`: the program had seen an error before this call."""
        self._rebuilding = self._rebuilding or Rebuilding.of(self.group)
        rebuilt = self._rebuilding.run(min_size, timeout, began, told)
        self._rebuilding = None
        return None if rebuilt is self.group else communicator(rebuilt)

    def _stop_rebuilding(self) -> None:
        if self._rebuilding and self._rebuilding.group is not self.group:
            shutdown.close(self._rebuilding.group, None)

    def embed(self) -> Embedded:
        """Put the communicator under another library's interface."""
        self.group.job.embedded = True
        return Embedded(self.group.executor, self)

    def companion(self) -> Communicator:
        """A second communicator, for messages. Collective, but not counted as a call."""
        second = self.split("init", 0, 0, None, 1)
        assert second is not None
        other = second._lifecycle.group
        self.group.companion, other.companion = other, self.group
        return second

    def set_timeout(self, seconds: float) -> None:
        check_timeout(seconds)
        self.group.timeout = seconds
