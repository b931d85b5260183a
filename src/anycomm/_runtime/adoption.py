"""Finds the plugin that can adopt another library's group, and bounds that group's gather."""

from collections.abc import Callable

from anycomm._core import clock
from anycomm._errors import CommTimeoutError
from anycomm._runtime.workers import Workers
from anycomm.plugin import Adoption
from anycomm.plugin._registry import registry


def adoption_of(obj: object) -> Adoption:
    adoption = obj if isinstance(obj, Adoption) else registry().hook.anycomm_adopt(obj=obj)
    if not isinstance(adoption, Adoption):
        raise TypeError(
            f"can't adopt a {type(obj).__module__}.{type(obj).__qualname__}; pass an mpi4py "
            "communicator, a torch ProcessGroup, a Paddle Group, an Accelerator, or an object "
            "with world_pg"
        )
    return adoption


def within(timeout: float, adoption: Adoption) -> Callable[[bytes], list[bytes]]:
    """The group's all_gather with a deadline. It runs on a thread, so that Ctrl-C works too."""
    deadline = clock.now() + timeout

    def all_gather(data: bytes) -> list[bytes]:
        rows: list[bytes] = []
        workers = Workers()
        finished = workers.start([(None, lambda: rows.extend(adoption.all_gather(data)), ())])
        workers.stop(0)
        while not finished.wait(0.05):
            if clock.now() > deadline:
                raise CommTimeoutError(
                    f"rank {adoption.rank} timed out after {timeout:g} s in adopt; every member "
                    "of the group must call it, and its library doesn't say which did not",
                    set(range(adoption.size)) - {adoption.rank},
                )
        return rows

    return all_gather
