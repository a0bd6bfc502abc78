"""The core library: workloads, networks, SAC and PPO, the learner and the equivalence check.

Importing this package registers the algorithms' descriptions and does not import torch. docs/core.md is a tour.
"""

from .description import register_algorithm
from .ppo import PpoDescription
from .sac import SacDescription

register_algorithm(SacDescription())
register_algorithm(PpoDescription())
