"""The containers that are measured, filled with values that tell the leaves apart."""

from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[np.float32]]


def gradients(count: int, least: int, most: int) -> Arrays:
    """Lengths in bytes from `least` to `most`, evenly spread on a log scale, in no order."""
    lengths = np.random.default_rng(0).permutation(np.geomspace(least, most, count)) // 4
    return {f"layer.{at}": np.empty(round(n), np.float32) for at, n in enumerate(lengths)}


def gpt2() -> Arrays:
    """The 148 tensors of GPT-2's smallest model: 498 MB."""
    width = 768
    shapes: dict[str, tuple[int, ...]] = {"wte": (50257, width), "wpe": (1024, width)}
    norm, wide = (width,), 4 * width
    for layer in range(12):
        block = {"ln_1": norm, "attn": (width, 3 * width), "attn_proj": (width, width)}
        block |= {"ln_2": norm, "fc": (width, wide), "fc_proj": (wide, width)}
        for name, shape in block.items():
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[-1:]}
    shapes |= {"ln_f.weight": norm, "ln_f.bias": norm}
    return OrderedDict((name, np.empty(shape, np.float32)) for name, shape in shapes.items())


def in_framework(arrays: Arrays, framework: str) -> tuple[dict[str, Any], Arrays]:
    """The framework's own arrays of those shapes, and NumPy's views of them."""
    if framework == "numpy":
        return arrays, arrays
    import torch

    tensors = type(arrays)((name, torch.empty(array.shape)) for name, array in arrays.items())
    return tensors, {name: tensor.numpy() for name, tensor in tensors.items()}


def fill(views: Arrays, factor: float) -> None:
    for index, view in enumerate(views.values()):
        view[...] = factor * (index % 1000 + 1)


def holds(views: Arrays, factor: float) -> bool:
    return all(
        view.min() == view.max() == factor * (index % 1000 + 1)
        for index, view in enumerate(views.values())
    )
