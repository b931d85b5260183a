"""Takes the calls of anycomm's groups from torch's dispatcher, and passes any other group's on.

torch before 2.14 has no other way to a backend that is written in Python. Later ones hand such a
backend's Work back in a wrapper, which can't say whether it is complete.
"""

import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from anycomm_torch._distributed.backend import AnycommBackend
from anycomm_torch._distributed.calls import COLLECTIVES

_METHODS = {
    "_allgather_base_": "all_gather_single",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "recv_any_source_": "recv_anysource",
}
"""The operators whose names aren't their methods'."""
_SPARE_DEVICE = torch.device(torch._C._get_privateuse1_backend_name())
_SPARE_KEYS = torch.DispatchKeySet(torch.DispatchKey.PrivateUse1)


class _Holder(dist.ProcessGroup):  # type: ignore[misc]
    """C++ wraps the Work that a Python group gives it, in one that keeps it alive."""

    def __init__(self, work: Any) -> None:
        super().__init__(0, 1)
        self.work = work

    def barrier(self, opts: Any) -> Any:
        return self.work


def _options(given: dict[str, Any]) -> SimpleNamespace:
    return SimpleNamespace(
        asyncOp=given["async_op"],
        timeout=timedelta(milliseconds=given.get("timeout", -1)),
        reduceOp=dist.ReduceOp.RedOpType(given["reduce_op"].op()) if "reduce_op" in given else None,
        rootRank=given.get("root_rank"),
        rootTensor=given.get("root_tensor"),
    )


def _call(backend: Any, method: str, tensors: tuple[Any, ...], given: dict[str, Any]) -> Any:
    if method == "monitored_barrier":
        return backend.monitored_barrier(timedelta(milliseconds=given["timeout"]))
    if method not in COLLECTIVES:
        return getattr(backend, method)(*tensors, *given.values())
    sizes = [value for name, value in given.items() if name.endswith("split_sizes")]
    opts = _options(given)
    return getattr(backend, method)(*(tensors if method != "barrier" else ()), *sizes, opts)


def _pass_on(operator: Any, owner: Any, backend: Any, tensors: Any, rest: tuple[Any, ...]) -> Any:
    """Through the kernel of a spare device, which differs only in the backend that it looks up.

    Python can call the overridden one only with the GIL held, and then Gloo's threads deadlock.
    """
    if not operator._schema.returns:  # it has no other kernel
        return backend.monitored_barrier(timedelta(milliseconds=rest[1]), rest[2])
    group = dist.ProcessGroup(backend.rank(), backend.size())
    group.bound_device_id = owner.bound_device_id
    group._register_backend(_SPARE_DEVICE, dist.ProcessGroup.BackendType.CUSTOM, backend)
    return operator.redispatch(_SPARE_KEYS, *tensors, group.boxed(), *rest)


def _returns_to_python(caller: FrameType, spellings: set[str]) -> bool:
    """Whether that frame has called the group's method, and not C++ that will use the Work."""
    names = caller.f_code.co_names
    if "_broadcast_coalesced" in names or c10d._allow_inflight_collective_as_graph_input():
        return False
    return not spellings.isdisjoint(names)


def _kernel(operator: Any, method: str, key: str) -> Callable[..., Any]:
    schema = operator._schema
    names = [argument.name for argument in schema.arguments]
    at = names.index("process_group")
    defaults = {each.name: each.default_value for each in schema.arguments[at + 1 :]}
    device = torch.device("cuda" if "CUDA" in key else "cpu")
    spellings = {
        method,
        *(name for name in COLLECTIVES if COLLECTIVES[name] is COLLECTIVES.get(method)),
    }

    def kernel(*arguments: Any) -> Any:
        group = dist.ProcessGroup.unbox(arguments[at])
        backend = group._get_backend(device)
        given = defaults | dict(zip(defaults, arguments[at + 1 :], strict=False))
        if not isinstance(backend, AnycommBackend):
            return _pass_on(operator, group, backend, arguments[:at], tuple(given.values()))
        if backend.options._timeout != backend.calls.timeout:  # C++ has set it
            backend.set_timeout(backend.options._timeout)
        work = _call(backend, method, arguments[:at], given)
        if not schema.returns:
            return None
        if _returns_to_python(sys._getframe(1), spellings):
            backend.given.kept = work  # Python then gets the Work itself, if it still lives
        else:
            work = dist.ProcessGroup.barrier(_Holder(work), c10d.BarrierOptions())
        return work.boxed() if len(schema.returns) == 1 else (arguments[0], work.boxed())

    torch._C._dynamo.eval_frame.set_code_exec_strategy(kernel.__code__, _never_compile())
    return kernel


def _never_compile() -> Any:
    frames = torch._C._dynamo.eval_frame
    return frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)


@cache
def install(device_type: str) -> Any:
    """For the rest of the process, since the cache keeps the library."""
    library = torch.library.Library("c10d", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        method = _METHODS.get(name, name.removesuffix("_"))
        if namespace != "c10d" or not hasattr(AnycommBackend, method):
            continue
        for key in (device_type.upper(), f"Sparse{device_type.upper()}"):
            if torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key):
                kernel = _kernel(getattr(torch.ops.c10d, name).default, method, key)
                with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                    library.impl(name, kernel, key, allow_override=True)
    return library
