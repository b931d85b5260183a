"""DeepSpeed's shared-memory all_reduce, called without the layers above it."""

import os
import uuid
from pathlib import Path
from typing import Any

from _targets.peers import Peer, Variants
from anycomm.harness.bench._timing import Call

INSTALL = (
    "DeepSpeed is not installed. It needs a C++ compiler, and stays out of the environment with\n"
    "    pip install --no-deps --no-build-isolation --target DIR "
    "deepspeed==0.20.3 einops hjson msgpack ninja py-cpuinfo\n"
    "    PYTHONPATH=DIR make bench"
)
_AVX512 = 2


class DeepSpeed(Peer):
    in_place = True

    def __init__(self, comm: Any, folder: str) -> None:
        # The kernel opens no socket: the address and the port only name its files in /dev/shm.
        key = comm.broadcast_object(uuid.uuid4().hex)
        os.environ.update(
            DS_ACCELERATOR="cpu",
            LOCAL_SIZE=str(comm.size),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=key,
        )
        import deepspeed
        import torch
        from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

        torch.set_num_threads(1)
        self.name = f"DeepSpeed {deepspeed.__version__}"
        module = ShareMemCommBuilder().load()  # compiled at the first use, and then cached
        if module.vector_kernel_level() < _AVX512:
            raise RuntimeError("DeepSpeed's 16-bit kernels need AVX-512, which this CPU lacks")
        comm.barrier()
        try:
            module.initialize(comm.size, comm.rank)
            comm.barrier()
        finally:
            # DeepSpeed never removes them. The ranks keep their mappings.
            for file in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{key}_*"):
                file.unlink(missing_ok=True)
        self._op = torch.ops.deepspeed.inference_all_reduce_

    def variants(self, op: str, x: Any, out: Any) -> Variants:
        overload = self._op.default
        callables = {"operator": self._op, "overload": overload, "bare overload": overload._op}
        return {name: [Call(function, (x,))] for name, function in callables.items()}
