"""Public functions that prepare the GPU for later calls. They need no torch."""

from __future__ import annotations

from dg_aot import settings
from dg_aot.cuda.driver import current_device
from dg_aot.kernel import sm_limit
from dg_aot.kernel.loading import load_embedded
from dg_aot.runtime import checked_size, current_gpu


def preload() -> None:
    """Loads every embedded kernel onto the current GPU, so that no later call has to."""
    settings.on_miss()  # a bad value fails at start-up
    load_embedded(current_device())


def set_num_sms(n: int | None) -> None:
    """Keeps later GEMMs to `n` SMs of each GPU. None lifts the limit. It compiles nothing."""
    sm_limit.limit = None if n is None else checked_size("n", n, 1)


def get_num_sms() -> int:
    """The SMs that a GEMM may take on the current GPU, or on an H100 if there is none."""
    return sm_limit.usable_sms(current_gpu().sms)
