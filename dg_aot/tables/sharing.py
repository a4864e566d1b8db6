"""Lets signatures share a kernel where that costs next to nothing, to keep the wheel small."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from dg_aot.matmul.problem import Signature
from dg_aot.matmul.sm90.config import Config

_TOLERANCE = 1.005


def share(
    times_us: Mapping[Signature, Mapping[Config, float]], present: Iterable[Config]
) -> dict[Signature, Config]:
    """Picks a config for each signature, adding few to those that are `present` anyway."""
    near_best = {}
    for signature, times in times_us.items():
        limit = min(times.values()) * _TOLERANCE
        near_best[signature] = {config for config, time in times.items() if time <= limit}
    kept = set(present)
    unserved = [configs for configs in near_best.values() if not configs & kept]
    while unserved:
        votes = Counter(config for configs in unserved for config in configs)
        winner = max(sorted(votes), key=votes.__getitem__)
        kept.add(winner)
        unserved = [configs for configs in unserved if winner not in configs]
    return {
        signature: min(sorted(configs & kept), key=times_us[signature].__getitem__)
        for signature, configs in near_best.items()
    }
