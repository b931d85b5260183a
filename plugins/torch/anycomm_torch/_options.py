"""c10d's option objects, built once each."""

from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

NO_TIMEOUT = timedelta(days=3650)
"""The library's timeout. The core owns the deadlines."""

REDUCE_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
    "band": dist.ReduceOp.BAND,
    "bor": dist.ReduceOp.BOR,
    "bxor": dist.ReduceOp.BXOR,
}


@cache
def options(call: str, reduction: str | None = None, root: int | None = None) -> Any:
    built = getattr(c10d, f"{call}Options")()
    if reduction is not None:
        built.reduceOp = REDUCE_OPS[reduction]
    if root is not None:
        built.rootRank = root
    return built
