"""ML-Agents 1.1.0's PPO: an actor, a critic and one Adam."""
