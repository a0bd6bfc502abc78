"""A GPU's float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_float32() -> Iterator[None]:
    """Without TF32, so that a GPU computes what the CPU does."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
    with_tf32 = [backend for backend in backends if backend.allow_tf32]
    for backend in with_tf32:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend in with_tf32:
            backend.allow_tf32 = True
