"""How many SMs a GEMM may take."""

from __future__ import annotations

_limit: int | None = None


def set_limit(sms: int | None) -> None:
    global _limit
    _limit = sms


def usable_sms(present: int) -> int:
    return min(_limit or present, present)
