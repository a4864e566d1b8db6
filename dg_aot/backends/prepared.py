"""Calls that have passed their checks, by their operands' shapes, strides, types and devices."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

# A server sees a new M with most batches, and a prepared call holds about 4 kB.
_MAX_CALLS = 16384

calls: dict[Hashable, Any] = {}
_lock = threading.Lock()


def remember(key: Hashable, call: object) -> None:
    with _lock:
        if len(calls) >= _MAX_CALLS:
            for old in list(calls)[: _MAX_CALLS // 4]:
                del calls[old]
        calls[key] = call


def forget_all() -> None:
    with _lock:
        calls.clear()
