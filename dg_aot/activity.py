"""What this process has done: its log, and the counts behind `stats()`."""

from __future__ import annotations

import logging
import os
import threading

log = logging.getLogger("dg_aot")

_lock = threading.Lock()
_counts = dict.fromkeys(("embedded", "generic", "cached", "compiled", "tuned"), 0)
_warned: set[str] = set()


def stats() -> dict[str, int]:
    """This process's counts.

    `embedded`, `generic`, `cached` and `tuned` count the signatures that were served from each
    source; `cached` also counts a `KernelBuilder`'s hits. `compiled` counts compiled kernels.
    """
    with _lock:
        return dict(_counts)


def count(what: str) -> None:
    with _lock:
        _counts[what] += 1


def warn_once(topic: str, message: str) -> None:
    with _lock:
        first = topic not in _warned
        _warned.add(topic)
    log.log(logging.WARNING if first else logging.DEBUG, "%s", message)


class _Fallback(logging.StreamHandler):  # type: ignore[type-arg]
    """Prints to stderr, unless the application has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            super().emit(record)


def _apply_log_level() -> None:
    text = os.environ.get("DG_AOT_LOG", "").strip()
    if not text:
        return
    level = int(text) if text.isdecimal() else logging.getLevelName(text.upper())
    if not isinstance(level, int):
        log.warning("DG_AOT_LOG is %r; set it to debug, info, warning or error", text)
        return
    handler = _Fallback()
    handler.setFormatter(logging.Formatter("dg_aot %(levelname)s: %(message)s"))
    log.addHandler(handler)
    log.setLevel(level)


_apply_log_level()
