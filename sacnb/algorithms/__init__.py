"""What an update computes: one folder per algorithm."""

from sacnb.algorithms.sac.algorithm import Sac
from sacnb.core.algorithm import Algorithm

ALGORITHMS: dict[str, Algorithm] = {"sac": Sac()}
