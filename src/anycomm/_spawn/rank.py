"""One rank of a `spawn`. As a script, it is given the name of its parent's socket."""

import contextlib
import importlib.util
import os
import pickle
import sys
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from typing import NamedTuple

import cloudpickle

from anycomm._control import sockets
from anycomm._errors import PeerLostError, RemoteError, traceback_of
from anycomm._launch.detect import detect
from anycomm._runtime.api import init

ModuleFiles = dict[str, tuple[str | None, list[str] | None]]
"""For each module, its file and, for a package, its folders."""


class Failure(NamedTuple):
    traceback: str
    error: bytes
    """Pickled; empty if it can't be."""
    is_echo: bool
    """It only follows from another rank's failure."""


def module_files() -> ModuleFiles:
    found: ModuleFiles = {}
    for name, module in sys.modules.copy().items():
        with contextlib.suppress(AttributeError, TypeError):
            attributes = object.__getattribute__(module, "__dict__")  # a lazy module stays unloaded
            file, folders = attributes.get("__file__"), attributes.get("__path__")
            file = file if isinstance(file, str) and file.endswith(".py") else None
            if file or folders is not None:
                found[name] = file, None if folders is None else [*map(os.fspath, folders)]
    return found


class _ParentsModules:
    """The last resort of an import: where the parent has that module from.

    A function is pickled by its module's name, and pytest and others load modules from files that
    `sys.path` doesn't lead to.
    """

    def __init__(self, files: ModuleFiles) -> None:
        self._files = files

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._files:
            return None
        file, folders = self._files[name]
        spec = (
            importlib.util.spec_from_file_location(name, file) if file else ModuleSpec(name, None)
        )
        if spec is not None:
            spec.submodule_search_locations = folders
        return spec


def _run(parent: Connection) -> bytes:
    sys.path[:], sys.argv[:], files, (backend, timeout, device, check) = parent.recv()
    sys.meta_path.append(_ParentsModules(files))
    function, args = pickle.loads(parent.recv_bytes())
    with init(backend, timeout=timeout, device=device, check=check) as comm:
        result = function(comm, *args)
    try:
        return bytes(cloudpickle.dumps(result))
    except Exception as error:
        error.add_note("spawn can't pickle what the function returned")
        raise


def _failure(error: BaseException) -> Failure:
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    return Failure(traceback_of(error), pickled, isinstance(error, PeerLostError | RemoteError))


def main() -> int:
    rank = detect().rank
    with Connection(sockets.connect_locally(sys.argv[1]).detach()) as parent:
        try:
            result = _run(parent)
        except BaseException as error:
            parent.send((rank, tuple(_failure(error))))
            return 1
        parent.send((rank, None))
        parent.send_bytes(result)
    return 0


if __name__ == "__main__":
    sys.exit(main())
