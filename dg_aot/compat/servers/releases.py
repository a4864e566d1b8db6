"""The servers' releases that the plug-ins serve.

Both need names that a release may change, and a wrong guess could break a model, so a plug-in stays
off in any release that it was not tested with.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from dg_aot.errors import UnsupportedError


class Server(NamedTuple):
    package: str
    title: str
    oldest: tuple[int, ...]
    newest: tuple[int, ...]
    """Its patch releases count too."""

    def require(self, version: str) -> None:
        numbers = tuple(map(int, re.findall(r"\d+", version)))
        is_newer = numbers[: len(self.newest)] > self.newest
        if is_newer or numbers < self.oldest:
            oldest, newest = (".".join(map(str, end)) for end in (self.oldest, self.newest))
            raise UnsupportedError(
                f"{self.title} is {version}, but the plug-in serves {oldest} to {newest}; upgrade "
                f"{'dg_aot' if is_newer else self.title}"
            )


VLLM = Server("vllm", "vLLM", (0, 26), (0, 36))
SGLANG = Server("sglang", "SGLang", (0, 5, 17), (1, 0))
