"""Pipeline parallelism: stages that pass activations forward and gradients back."""

from anycomm.pipeline._schedules import (
    all_forward_all_backward,
    forward_only,
    one_forward_one_backward,
)
from anycomm.pipeline._spec import Spec
from anycomm.pipeline._stage import Stage

__all__ = [
    "Spec",
    "Stage",
    "all_forward_all_backward",
    "forward_only",
    "one_forward_one_backward",
]
