"""Start-up through a Paddle `Group` that the user already has."""

from typing import Any

import numpy as np

from anycomm.plugin import Adoption, BackendUnavailableError, LibraryGroup
from anycomm_paddle._library import paddle


def adopt(group: Any) -> Adoption:
    rank, size = group.rank, len(group.ranks)
    if group.ranks == [paddle.distributed.get_rank()]:
        rank = 0  # in a group of one, Paddle gives a negative rank and no process group
    if rank < 0:
        raise ValueError(
            f"this process is not in the Paddle group of ranks {group.ranks}; "
            "only its members may adopt it"
        )
    place = paddle.framework._current_expected_place_()
    if size == 1:
        library = "NCCL" if place.is_gpu_place() else "GLOO"
    elif group.process_group is None:
        raise ValueError("this Paddle group belongs to a static graph; adopt one from dynamic mode")
    else:
        library = group.process_group.name()
    if library == "GLOO":
        backend, device, place = "paddle-gloo", "cpu", paddle.CPUPlace()
    elif library != "NCCL":
        raise BackendUnavailableError(
            f"a Paddle group on {library} can't be adopted, only Gloo or NCCL; use anycomm.init"
        )
    elif place.is_gpu_place():
        backend, device = "paddle-nccl", f"cuda:{place.get_device_id()}"
    else:
        raise ValueError("to adopt a Paddle NCCL group, first call paddle.set_device for its GPU")

    def all_gather(data: bytes) -> list[bytes]:
        if size == 1 or not data:  # an empty all_gather ends the process
            return [data] * size
        mine = np.frombuffer(data, np.uint8)
        x, rows = (paddle.to_tensor(np.tile(mine, n), place=place) for n in (1, size))
        group.process_group.all_gather_into_tensor(rows, x, True)
        return [row.tobytes() for row in rows.numpy().reshape(size, -1)]

    def barrier() -> None:
        if size > 1:
            gpu = [] if device == "cpu" else [place.get_device_id()]
            group.process_group.barrier(*gpu).wait()

    own = LibraryGroup(repr(group.name), range(size), all_gather, barrier)
    return Adoption(rank, size, backend, device, all_gather, lambda: [own])
