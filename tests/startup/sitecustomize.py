"""On the path of every new interpreter that a test leads to. It saves a third of the time of importing torch.

That much goes into the garbage collector, which walks torch's objects again and again, and once more at exit.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

import usual_priority  # noqa: F401


class UncollectedLoader(SourceFileLoader):
    def exec_module(self, module):
        collecting = gc.isenabled()
        gc.disable()
        try:
            super().exec_module(module)
        finally:
            gc.freeze()
            if collecting:
                gc.enable()


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ("torch", "torch._dynamo") and (spec := PathFinder.find_spec(name, path)):
            spec.loader = UncollectedLoader(name, spec.origin)
            return spec
        return None


sys.meta_path.insert(0, Finder)
