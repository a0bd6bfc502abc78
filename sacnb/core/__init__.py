"""What notebooks compose: workloads, networks, SAC and PPO, the optimizations, the learner and the check.

docs/core.md is a tour. Importing this package loads the algorithms' descriptions, and no torch.
"""

from .ppo import PpoDescription
from .sac import SacDescription
from .workload import register_algorithm

# Modules outside `core` that add optimizations to the catalogue. They load when the catalogue does.
EXTENSIONS: list[str] = []

register_algorithm(SacDescription())
register_algorithm(PpoDescription())
