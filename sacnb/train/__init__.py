"""Unity's protocol: messages to arrays and back, in the trainer's own process. It knows nothing of learners."""

import numpy as np

vars(np).setdefault("bool", np.bool_)  # mlagents-envs 0.28 uses this name, which numpy 1.24 to 1.26 lack
