"""The core library: workloads, networks, SAC and PPO, the optimizations, the learner and the equivalence check.

Importing this package registers the algorithms' descriptions and does not import torch. docs/core.md is a tour.
"""

from .ppo import PpoDescription
from .sac import SacDescription
from .workload import register_algorithm

# Modules outside `core` that add optimizations to the catalogue. They load when the catalogue does.
EXTENSIONS: list[str] = []

register_algorithm(SacDescription())
register_algorithm(PpoDescription())
