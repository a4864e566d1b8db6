"""How many SMs a GEMM may take."""

from __future__ import annotations

limit: int | None = None


def usable_sms(present: int) -> int:
    return min(limit or present, present)
