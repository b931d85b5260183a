"""A step of SGD on a small transformer, under each kind of parallelism."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from _torch_backend.calls import Made

LAYERS, WIDTH, HEAD_WIDTH, TOKENS = 4, 256, 64, (2, 32)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, x: Any) -> Any:
        normed = self.norms[0](x)
        heads = [
            each(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        ]
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norms[1](x))))


def _transformer() -> Any:
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(LAYERS)))


def _step(model: Any, seed: int) -> Made:
    """The rate is 0, so that every step does the same arithmetic. The result is a gradient."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, foreach=False)
    x = torch.randn(*TOKENS, WIDTH, generator=torch.Generator().manual_seed(seed))
    last, result = list(model.parameters())[-1], torch.zeros(WIDTH // 2)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        result.copy_(getattr(last.grad, "_local_tensor", last.grad)[: len(result)])

    return step, [result]


def ddp_step(x: Any) -> Made:
    model = nn.parallel.DistributedDataParallel(_transformer(), bucket_cap_mb=3)
    if dist.get_backend() == "fake":  # whose futures hold no tensor
        model.register_comm_hook(None, noop_hook)
    return _step(model, dist.get_rank())


def fsdp2_step(x: Any) -> Made:
    model, mesh = _transformer(), init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return _step(model, dist.get_rank())


def tensor_parallel_step(x: Any) -> Made:
    model, mesh = _transformer(), init_device_mesh("cpu", (2,))
    for block in model:
        plan: dict[str, Any] = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        plan |= {name: RowwiseParallel() for name in ("mix", "down")}
        parallelize_module(block, mesh, plan, src_data_rank=None)
    return _step(model, 0)
