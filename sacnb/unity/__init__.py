"""Real training: an in-process connection to Unity players, and the plugin for `mlagents-learn`."""

import numpy as np

vars(np).setdefault("bool", np.bool_)  # mlagents-envs 0.28 uses this name, which numpy 1.24 to 1.26 lack
