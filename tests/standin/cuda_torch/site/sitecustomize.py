"""Has the shim adjust torch if, and when, this process imports it."""

import sys


class _OnTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            from standin.cuda_torch import shim

            shim.install()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _OnTorch())
