"""Verified timings of optimizations to Unity ML-Agents' SAC and PPO.

Start with `load_workload`, `bench` and `Playground`; `help()` on each gives an example. The package has four parts:

- `core`: workloads, networks, SAC and PPO, the optimizations, the learner and the check.
- `native`: the compiled engine.
- `train`: the link to Unity, the collector and the ML-Agents plugin.
- `lab`: timing, run folders, trials, panels, plots and the command line.

Names load on first use, so reading a file needs no torch, and training needs no notebook library.
"""

import sys
from types import ModuleType

import lazy_loader

from sacnb import core

__version__ = "0.5.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # the names are in __init__.pyi

core.EXTENSIONS.append("sacnb.native.engine")


class _Package(ModuleType):
    """Keeps `sacnb.train` the function. Importing the subpackage `train` would otherwise bind that name to itself."""

    def __setattr__(self, name: str, value: object) -> None:
        if name != "train" or not isinstance(value, ModuleType):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple:
        """Pickle by name, as a plain module does. A user's optimization takes `sacnb` along to a worker."""
        return __import__, (self.__name__,)


sys.modules[__name__].__class__ = _Package
