"""A bounded table, since a server sees many sizes."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class Recent(dict[Hashable, Any]):
    """A dict of at most `limit` entries. When it is full, the oldest quarter is dropped."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit, self._lock = limit, threading.Lock()

    def remember(self, key: Hashable, value: _Value) -> _Value:
        with self._lock:
            if len(self) >= self._limit:
                for old in list(self)[: self._limit // 4]:
                    del self[old]
            self[key] = value
        return value

    def forget_all(self) -> None:
        with self._lock:
            self.clear()
