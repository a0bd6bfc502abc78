"""Working in ML-Agents' process without leaning on its state, or changing it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from mlagents.torch_utils import default_device

from sacnb.core.threads import threads_restored


@contextmanager
def as_guest() -> Iterator[None]:
    """torch's thread count is as before afterwards. Meanwhile, new tensors go where ML-Agents' networks are.

    ML-Agents leaves that to torch's default device, which is wrong after `--torch-device cpu` and on its own threads.
    """
    device = default_device()
    with threads_restored(), nullcontext() if torch.empty(0).device.type == device.type else device:
        yield
