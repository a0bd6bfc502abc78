"""ML-Agents 1.1.0's SAC, built from a plan of strategies. The maths never asks what is switched on."""
