"""Verified timings of optimizations to Unity ML-Agents' SAC and PPO.

Names load on first use, so that reading a file needs no torch and training needs no notebook libraries.
"""

import lazy_loader

from sacnb import algorithms  # noqa: F401  (it registers them)

__version__ = "0.4.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # the names are in __init__.pyi
