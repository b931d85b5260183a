"""A call's event in torch's profiler, as Gloo's: asynchronous, with the shapes of its inputs."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from anycomm_torch._distributed.work import TorchWork


def _tensors(nested: Any) -> list[Any]:
    if isinstance(nested, torch.Tensor):
        return [nested]
    return [tensor for item in nested for tensor in _tensors(item)]


def is_sparse(inputs: Any) -> bool:
    return any(tensor.is_sparse for tensor in _tensors(inputs))


def recorded(event: str, inputs: Any, make: Callable[..., TorchWork], *args: Any) -> TorchWork:
    if not torch._C._autograd._profiler_enabled():
        return make(*args)
    record = torch._C._autograd._record_function_with_args_enter(event, *_tensors(inputs))
    ended = torch.futures.Future()
    with torch._C.DisableTorchFunction():
        torch.ops.profiler._call_end_callbacks_on_jit_fut(record, ended)
    end = partial(_complete_on_another_thread, ended)
    try:
        work = make(*args)
    except BaseException:
        end()
        raise
    work.at_end(end)
    return work


def _complete_on_another_thread(future: Any) -> None:
    """Python has no other way to tell the profiler that an event needn't nest in the others."""
    thread = threading.Thread(target=future.set_result, args=(None,), name="anycomm-profiler")
    thread.start()
    thread.join()
