"""Verified timings of optimizations to Unity ML-Agents' SAC and PPO.

Start with `load_workload`, `bench` and `Playground`; `help()` on each gives an example. The package has five parts:

- `core`: workloads, networks, SAC and PPO, the learner and the check.
- `native`: the compiled engine.
- `optimizations`: the toggles, and the variants that combine them.
- `unity`: the link to Unity, the collector and the ML-Agents plugin.
- `lab`: timing, run folders, trials, panels, plots and the command line.

Names load on first use, so reading a file needs no torch, and training needs no notebook library.
"""

import lazy_loader

__version__ = "0.5.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # the names are in __init__.pyi
