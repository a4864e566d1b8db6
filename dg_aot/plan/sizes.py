"""The size of a scale's block, and arithmetic on sizes."""

from __future__ import annotations

SCALE_BLOCK = 128


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
