"""Derive independent random streams from one seed."""

import hashlib


def stream_seed(seed: int, *purpose: str | int) -> int:
    """Hash a seed and a purpose into a reproducible 63-bit seed. Sums such as `seed + step` would collide."""
    digest = hashlib.sha256("\0".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
