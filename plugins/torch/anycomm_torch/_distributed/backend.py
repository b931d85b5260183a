"""The `Backend` to which torch's dispatcher brings a group's calls."""

import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from anycomm_torch._distributed import profiling
from anycomm_torch._distributed.calls import COLLECTIVES, Calls, Collective
from anycomm_torch._distributed.start import connect, fresh_prefix
from anycomm_torch._distributed.work import TorchWork

_HAS_PYTHON_BACKENDS = "rank" in (c10d.Backend.__init__.__doc__ or "")
"""Whether Python can implement a `Backend`, as it can from torch 2.14."""


class AnycommBackend:
    """The methods' names and arguments are torch's."""

    options: Any

    def __init__(self, calls: Calls, name: str) -> None:
        self.calls, self._name = calls, name
        self.given = threading.local()
        """Its `work`, if it has one, is replaced by each that this thread is given."""

    def name(self) -> str:
        return self._name

    getBackendName = _get_backend_name = name

    def _call(self, event: str, inputs: Any, make: Callable[..., TorchWork], *args: Any) -> Any:
        work = profiling.recorded(f"{self._name}:{event}", inputs, make, *args)
        if hasattr(self.given, "work"):
            self.given.work = work
        return work

    def send(self, tensors: Sequence[Any], dstRank: int, tag: int) -> Any:
        return self._call("send", tensors, self.calls.send, tensors, dstRank, tag)

    def recv(self, tensors: Sequence[Any], srcRank: int, tag: int) -> Any:
        return self._call("recv", tensors, self.calls.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Sequence[Any], tag: int) -> Any:
        return self._call("recvAnySource", tensors, self.calls.recv_anysource, tensors, tag)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """C++ gives the timeout in a `BarrierOptions`. All late ranks are always named."""
        self.calls.monitored_barrier(getattr(timeout, "timeout", timeout))

    def set_timeout(self, timeout: timedelta) -> None:
        self.calls.set_timeout(timeout)
        self.options._timeout = timeout

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self.calls.calls_made()

    def shutdown(self) -> None:
        self.calls.close()

    def abort(self) -> None:
        self.calls.abort()


def _collective_method(collective: Collective) -> Callable[..., Any]:
    def method(self: AnycommBackend, *arguments: Any) -> Any:
        if len(arguments) < collective.arguments:
            arguments += (collective.options(),)
        inputs = arguments[: min(2, len(arguments) - 1)][-1:]
        event = collective.name
        if profiling.is_sparse(inputs):
            event = f"sparse_{event}"
        return self._call(event, inputs, self.calls.collective, collective, arguments)

    return method


for _method, _collective in COLLECTIVES.items():
    setattr(AnycommBackend, _method, _collective_method(_collective))
AnycommBackend.allreduce_sparse = AnycommBackend.allreduce  # type: ignore[attr-defined]


class PythonBackend(AnycommBackend, c10d.Backend):  # type: ignore[misc]
    supports_splitting = True
    # The base class's properties would each call themselves.
    supports_coalescing = supports_time_estimate = supports_shrinking = False
    supports_reconfigure = supports_window = False

    def __init__(self, store: Any, calls: Calls, name: str) -> None:
        c10d.Backend.__init__(self, calls.rank, calls.size)
        AnycommBackend.__init__(self, calls, name)
        self._options = c10d.Backend.Options(name, calls.timeout)

    @property
    def options(self) -> Any:
        return self._options

    def split(self, store: Any, ranks: list[int], opts: Any) -> "PythonBackend | None":
        if self.calls.rank not in ranks:
            return None
        calls = connect(store, ranks.index(self.calls.rank), len(ranks), opts._timeout)
        return PythonBackend(store, calls, self._name)


class InterceptedGloo(AnycommBackend, dist.ProcessGroupGloo):  # type: ignore[misc]
    """`kernels` brings its calls here. Before 2.14 a backend must be one of torch's own, and in any
    version DDP's C++ casts one that is named gloo to that class.

    Its Gloo connects only if C++ uses it in some other way, as in splitting a mixed group.
    """

    def __init__(self, store: Any, calls: Calls, name: str) -> None:
        options = dist.ProcessGroupGloo._Options()
        options._timeout, options._devices = calls.timeout, [_gloo_device(calls, lazy=True)]
        # A later Gloo group of the same name would read this one's address, and crash.
        store = dist.PrefixStore(fresh_prefix(store, calls.rank), store)
        dist.ProcessGroupGloo.__init__(self, store, calls.rank, calls.size, options)
        AnycommBackend.__init__(self, calls, name)
        self.list_ranks()

    def allow_offspring(self) -> None:
        """A Gloo that C++ splits or merges from this one would hang on its lazy device."""
        self.options._devices = [_gloo_device(self.calls, lazy=False)]

    def list_ranks(self) -> None:
        """Up to 2.13, splitting crashes without the list, except in a process's first Gloo."""
        if not self.options.global_ranks_in_group:
            self.options.global_ranks_in_group = list(range(self.calls.size))

    _set_sequence_number_for_group = list_ranks  # torch calls it after emptying the list


def _gloo_device(calls: Calls, lazy: bool) -> Any:
    gloo = dist.ProcessGroupGloo
    if calls.on_one_host:
        return gloo.create_device(hostname="127.0.0.1", lazy_init=lazy)
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        return gloo.create_device(interface=interface, lazy_init=lazy)
    return gloo.create_default_device(lazy_init=lazy)


def backend_class(name: str) -> Any:
    return PythonBackend if _HAS_PYTHON_BACKENDS and name != "gloo" else InterceptedGloo
