"""A model of GPU, as far as kernels are compiled and picked for it."""

from __future__ import annotations

from typing import NamedTuple

HOPPER = "sm_90a"


class Gpu(NamedTuple):
    name: str
    sms: int
    arch: str = HOPPER
    """What compilers call it. Stored tables and results leave it out, since the name implies it."""


H100 = Gpu("NVIDIA H100 80GB HBM3", 132)
