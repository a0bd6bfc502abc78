"""Keep glibc's allocator from holding freed memory. The allocators of Windows and macOS return large blocks anyway."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .files import MEGABYTE

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
LARGEST_HEAP_BLOCK = 32 * MEGABYTE  # where glibc's own, adaptive threshold ends


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def trim_heap() -> None:
    """Return the free pages between the heap's lasting objects, such as stored images, to the system."""
    _call_glibc("malloc_trim", 0)


def give_back_memory() -> None:
    """Return freed memory to the system. The process would otherwise keep the check's memory for the whole run."""
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


@contextmanager
def large_blocks_off_the_heap() -> Iterator[None]:
    """Give each large tensor its own pages during the block.

    A capture or a check leaves small, lasting objects between its tensors. On the heap, those would keep each freed
    tensor's place from being reused, and the process would grow to several times the update's memory.
    """
    _call_glibc("mallopt", M_MMAP_THRESHOLD, MEGABYTE // 4)
    try:
        yield
    finally:
        _call_glibc("mallopt", M_MMAP_THRESHOLD, LARGEST_HEAP_BLOCK)
        _call_glibc("mallopt", M_TRIM_THRESHOLD, 2 * LARGEST_HEAP_BLOCK)
