"""Reading `checkpoint.pt` safely."""

import io
from typing import Any

from sacnb.errors import InputError
from sacnb.files import PathLike, blaming, read_limited

MAX_MEGABYTES = 4096


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    import torch

    with blaming(path):
        content = read_limited(path, MAX_MEGABYTES)
        try:
            state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception:  # torch raises a dozen kinds here, and its advice is to load unsafely
            raise InputError("not a PyTorch checkpoint of plain tensors, or cut short") from None
        if not isinstance(state, dict):
            raise InputError("not an ML-Agents checkpoint: it has no sections")
    return state
