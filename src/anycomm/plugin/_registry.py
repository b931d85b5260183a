"""Finds the plugins. One that is broken is listed with its reason, and the rest work."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import pluggy

from anycomm._errors import BackendUnavailableError
from anycomm.plugin._entry_points import EntryPoint, installed
from anycomm.plugin._hooks import API_VERSION, ArrayInfo, BackendInfo, Hooks

Info = TypeVar("Info", BackendInfo, ArrayInfo)

_LISTED = {"shm": 0, "mpi": 1, "torch": 2, "paddle": 3}  # installers don't keep their order


class Entry(NamedTuple, Generic[Info]):
    """Something that a plugin offers. `info` is None if it was turned away, for `problem`."""

    name: str
    distribution: str
    info: Info | None
    problem: str | None = None


class Registry:
    def __init__(self, entry_points: Iterable[EntryPoint]) -> None:
        self._manager = pluggy.PluginManager("anycomm")
        self._manager.add_hookspecs(Hooks)
        self.hook = self._manager.hook
        self.backends: list[Entry[BackendInfo]] = []
        self.arrays: list[Entry[ArrayInfo]] = []
        # Ours first, so that no other plugin takes their names.
        for point in sorted(
            entry_points,
            key=lambda p: (p.distribution != "anycomm", p.distribution, _LISTED.get(p.name, 9)),
        ):
            self._load(point.name, point.distribution, point.load)

    def _load(self, name: str, distribution: str, load: Callable[[], object]) -> None:
        try:
            self.add(load(), distribution)
        except (Exception, SystemExit) as error:
            problem = f"its plugin failed to load: {type(error).__name__}: {error}"
            self.backends.append(Entry(name, distribution, None, problem))

    def add(self, plugin: object, distribution: str) -> None:
        """Take all of a plugin or, if it raises, none of it."""
        others = self._manager.get_plugins()
        if plugin in others:
            return
        backends, arrays = list(self.backends), list(self.arrays)
        try:
            self._manager.register(plugin, f"{distribution}:{id(plugin)}")
            self._manager.check_pending()
            for offered in self._manager.subset_hook_caller("anycomm_backends", others)():
                for info in offered:
                    _admit(backends, info, distribution, BackendInfo)
            for offered in self._manager.subset_hook_caller("anycomm_arrays", others)():
                for info in offered:
                    _admit(arrays, info, distribution, ArrayInfo)
        except BaseException:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)
            raise
        self.backends, self.arrays = backends, arrays

    def backend(self, name: str) -> BackendInfo:
        """The backend of that name, if it can be used on this machine."""
        entries = [entry for entry in self.backends if entry.name == name]
        if not entries:
            known = ", ".join(entry.name for entry in self.backends if entry.info)
            raise BackendUnavailableError(
                f"there is no backend named {name!r}; use one of {known}, or install its plugin"
            )
        entry = next((entry for entry in entries if entry.info), entries[0])
        reason = why_unavailable(entry)
        if reason or entry.info is None:
            raise BackendUnavailableError(f"backend {name!r} is unavailable: {reason}")
        return entry.info


def _admit(entries: list[Entry[Info]], info: Info, distribution: str, kind: type[Info]) -> None:
    if not isinstance(info, kind):
        raise TypeError(f"a hook gave {info!r} in place of a {kind.__name__}")
    holder = next((entry for entry in entries if entry.name == info.name and entry.info), None)
    problem = None
    if info.api_version != API_VERSION:
        problem = (
            f"it was written for plugin API {info.api_version}, and this anycomm has "
            f"{API_VERSION}; install matching versions of anycomm and {distribution}"
        )
    elif holder:
        problem = f"the name {info.name!r} is taken by {holder.distribution}; rename one of them"
    entries.append(Entry(info.name, distribution, None if problem else info, problem))


def why_unavailable(entry: Entry[BackendInfo]) -> str | None:
    if entry.info is None:
        return entry.problem
    try:
        return entry.info.unavailable()
    except Exception as error:
        return f"its availability check failed: {type(error).__name__}: {error}"


_lock = threading.RLock()
_registry: Registry | None = None


def registry() -> Registry:
    global _registry
    with _lock:
        if _registry is None:
            _registry = Registry(installed())
        return _registry


def register(plugin: object) -> None:
    """Add a `BackendInfo`, an `ArrayInfo` or an object with hooks to this process, uninstalled."""
    found, source = registry(), "this program"
    before = len(found.backends), len(found.arrays)
    if isinstance(plugin, BackendInfo):
        _admit(found.backends, plugin, source, BackendInfo)
    elif isinstance(plugin, ArrayInfo):
        _admit(found.arrays, plugin, source, ArrayInfo)
    else:
        found.add(plugin, source)
    added: list[Entry[Any]] = [*found.backends[before[0] :], *found.arrays[before[1] :]]
    for entry in added:
        if entry.problem:
            raise ValueError(f"can't register {entry.name!r}: {entry.problem}")
