"""What an update computes: one folder per algorithm."""

from sacnb.algorithms.ppo.algorithm import Ppo
from sacnb.algorithms.sac.algorithm import Sac
from sacnb.core.algorithm import Algorithm

ALGORITHMS: dict[str, Algorithm] = {"sac": Sac(), "ppo": Ppo()}
