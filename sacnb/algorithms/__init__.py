"""What an update computes: one folder per algorithm. Importing this loads their descriptions, and no torch."""

from sacnb.algorithms.ppo.description import PpoDescription
from sacnb.algorithms.sac.description import SacDescription
from sacnb.workloads.description import register_algorithm

register_algorithm(SacDescription())
register_algorithm(PpoDescription())
