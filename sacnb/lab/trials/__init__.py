"""Trials: short real runs that measure steps per second for each loop and each number of environments."""
