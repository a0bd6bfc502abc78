"""Freed memory goes back to the system."""

import platform
import subprocess
import sys

import pytest

# A new process, since the heap of this one holds whatever earlier tests left.
FRAGMENT_AND_TRIM = """
import psutil
from sacnb.core.memory import trim_heap

blocks = [b"x" * 50_000 for _ in range(2000)]
lasting = blocks[::20]
lasting.append(blocks[-1])
del blocks
held = psutil.Process().memory_info().rss
trim_heap()
print(held - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_the_free_pages_between_lasting_objects_are_returned():
    returned = int(subprocess.check_output([sys.executable, "-c", FRAGMENT_AND_TRIM]))
    assert returned > 80e6  # of the 95 MB that were freed
