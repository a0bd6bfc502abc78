"""Train on any `mlagents_envs` environment, to show that a variant still learns."""
