"""Puts CuPy on the stand-in if, and when, this process imports it."""

import sys


class _OnCupy:
    def find_spec(self, name, path=None, target=None):
        if name != "cupy":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                from standin import shim

                shim.before_import()
                execute(module)
                shim.after_import(module)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _OnCupy())
