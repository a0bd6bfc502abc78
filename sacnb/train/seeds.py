"""Independent random streams from one seed."""

import hashlib


def stream_seed(seed: int, *purpose: str | int) -> int:
    """The same for the same words, and unrelated for any others. Sums such as `seed + step` would collide."""
    digest = hashlib.sha256("\0".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
