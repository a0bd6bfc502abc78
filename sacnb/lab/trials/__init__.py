"""Short real runs of a build, for each loop and each number of environments."""
