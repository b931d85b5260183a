"""Imports `anycomm_torch` once torch has been imported, and runs the file that this one hides."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec


def _run() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if find_spec("anycomm_torch"):  # a job may start other Pythons too
        import wrapt

        wrapt.register_post_import_hook(lambda torch: import_module("anycomm_torch"), "torch")
    this = sys.modules.pop(__name__)
    hidden = find_spec(__name__)
    sys.modules[__name__] = module = this if hidden is None else module_from_spec(hidden)
    if hidden is not None and hidden.loader is not None:
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    _run()
