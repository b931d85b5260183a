# cython: binding=True
"""The ProcessGroup of a group that has no other backend."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from anycomm_torch._distributed import kernels, shortcut
from anycomm_torch._distributed.backend import InterceptedGloo
from anycomm_torch._distributed.calls import COLLECTIVES, Collective
from anycomm_torch._distributed.errors import InvalidArgument
from anycomm_torch._distributed.start import connect
from anycomm_torch._distributed.tensors import always_dispatch, may_skip_dispatcher


class AnycommGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The methods' names and arguments are torch's, and its C++ calls them too.

    An ordinary call goes straight to the communicator, since the dispatcher would take longer than
    a small one does. Any other goes through a plain ProcessGroup that has the same backend.
    """

    supports_reconfigure = supports_window = False  # the base class's would call themselves

    def __init__(self, store: Any, backend: Any, device_types: Iterable[str], device: Any) -> None:
        calls = backend.calls
        super().__init__(calls.rank, calls.size)
        self._store, self._backend, self._calls = store, backend, calls
        self.communicator, self.options = calls.communicator, backend.options
        self._plain = dist.ProcessGroup(store, calls.rank, calls.size)
        kind = dist.Backend.backend_type_map[backend.name()]
        for group in (self, self._plain):
            group.bound_device_id = device
            group._set_default_backend(kind)
            for device_type in device_types:
                group._register_backend(torch.device(device_type), kind, backend)

    def _dispatch(self, method: str, args: Any, keywords: Any) -> Any:
        if isinstance(self._backend, InterceptedGloo) and torch.cuda.is_initialized():
            kernels.install("cuda")
        given = self._backend.given
        given.work = None
        try:
            work = getattr(self._plain, method)(*args, **keywords)
            return given.work or work  # not its wrapper, which can only wait
        finally:
            vars(given).clear()

    def barrier(self, *args: Any, **keywords: Any) -> Any:
        if not args and len(keywords) == 1 and "opts" in keywords:
            args, keywords = (keywords["opts"],), {}
        return _barrier(self, *args, **keywords)

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Any:
        if may_skip_dispatcher((tensors, dstRank, tag)):
            return self._calls.send(tensors, dstRank, tag)
        return self._dispatch("send", (tensors, dstRank, tag), {})

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Any:
        if may_skip_dispatcher((tensors, srcRank, tag)):
            return self._calls.recv(tensors, srcRank, tag)
        return self._dispatch("recv", (tensors, srcRank, tag), {})

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        if may_skip_dispatcher((tensors, tag)):
            return self._calls.recv_anysource(tensors, tag)
        return self._dispatch("recv_anysource", (tensors, tag), {})

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[Any] | None = None,
    ) -> "AnycommGroup | None":
        """torch's own would make a real Gloo for each device type, and those race and hang."""
        calls = self._calls
        if not 0 < len(ranks) == len(set(ranks) & set(range(calls.size))):
            raise InvalidArgument(f"a split takes distinct ranks below {calls.size}; got {ranks}")
        members = sorted(ranks) if torch.__version__ < "2.14" else list(ranks)  # as torch's does
        if calls.rank not in members:
            return None
        name = group_name or f"{self.group_name}:split:{members}"
        store = dist.PrefixStore(f"{name}/", self._store)
        timeout = timeout or (opts or self.options)._timeout
        calls = connect(store, members.index(calls.rank), len(members), timeout)
        backend = type(self._backend)(store, calls, self._backend.name())
        types = [device.type for device in device_types or self._device_types]
        group = AnycommGroup(store, backend, types, self.bound_device_id)
        group._set_group_name(name)
        group._set_group_desc(group_desc or f"{self.group_desc}:split")
        return group

    def merge_remote_group(self, *args: Any, **keywords: Any) -> Any:
        if isinstance(self._backend, InterceptedGloo):
            self._backend.allow_offspring()
        return self._plain.merge_remote_group(*args, **keywords)

    def getBackendName(self) -> str:
        return str(self._backend.name())

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def _enable_collectives_timing(self) -> None:
        """As on Gloo, it changes nothing."""

    def _set_sequence_number_for_group(self) -> None:
        """It starts at 0 on every rank."""

    def _get_sequence_number_for_group(self) -> int:
        return int(self._calls.calls_made())

    def shutdown(self) -> None:
        self._calls.close()

    def abort(self) -> None:
        self._calls.abort()


def _collective_method(name: str, collective: Collective) -> Callable[..., Any]:
    options, count = collective.options, collective.arguments

    def method(self: AnycommGroup, *args: Any, **keywords: Any) -> Any:
        if len(args) == count and type(args[-1]) is options and not keywords:  # noqa: SIM102
            if may_skip_dispatcher(args[:-1]):
                return self._calls.collective(collective, args)
        return self._dispatch(name, args, keywords)

    return method


_barrier = _collective_method("barrier", COLLECTIVES["barrier"])
for _name, _collective in COLLECTIVES.items():
    if hasattr(dist.ProcessGroup, _name) and _name != "barrier":
        setattr(AnycommGroup, _name, _collective_method(_name, _collective))


def _hook_method(name: str) -> Callable[..., Any]:
    def method(self: AnycommGroup, *args: Any, **keywords: Any) -> Any:
        always_dispatch()  # it is the plain group's methods that run hooks
        return getattr(self._plain, name)(*args, **keywords)

    return method


for _name in vars(dist.ProcessGroup):
    if _name.endswith(("register_pre_hook", "register_post_hook")):
        setattr(AnycommGroup, _name, _hook_method(_name))
shortcut.install(AnycommGroup)
