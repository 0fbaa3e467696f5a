"""What this machine's CPU can do. It imports no torch."""

from functools import cache
from pathlib import Path


@cache
def _described() -> frozenset[str]:
    return frozenset(Path("/proc/cpuinfo").read_text().split())


def is_intel() -> bool:
    return "GenuineIntel" in _described()


def has_int8() -> bool:
    return "avx2" in _described()


def has_vnni() -> bool:
    """Without it, int8 kernels add pairs of products in 16 bits, which can overflow."""
    return not _described().isdisjoint(("avx512_vnni", "avx_vnni"))


def has_bf16() -> bool:
    """Without it, bf16 is emulated, and slower than fp32."""
    return not _described().isdisjoint(("avx512_bf16", "amx_bf16", "bf16"))
