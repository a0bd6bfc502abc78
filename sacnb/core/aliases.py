"""Type aliases that all parts use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray
RandomGenerator = np.random.Generator
Names = tuple[str, ...]
NamedValues = dict[str, Any]  # plain values by name: settings, keyword arguments, or a part of a JSON or YAML file
NamedTexts = dict[str, str]
NamedFloats = dict[str, float]
Arrays = Sequence[Array]
Shape = tuple[int, ...]
Shapes = dict[str, Shape]  # of one row of each column
Columns = dict[str, Array]  # one array per field of a batch, one row per step
