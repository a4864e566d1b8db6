"""The block of a checkpoint's weights, as its `quantization_config` tells it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dg_aot.formats import NARROW_BLOCK, PER_ROW, PER_TENSOR, SCALE_BLOCK, WEIGHT_BLOCK, Block

MODELOPT_FILE = "hf_quant_config.json"

_MOST_RAGGED = 0.02
_MXFP8 = (1, NARROW_BLOCK)
_BY_METHOD = {"fp8": PER_TENSOR, "fbgemm_fp8": PER_ROW, "mxfp8": _MXFP8}
_BY_MODELOPT_ALGORITHM = {
    "fp8": PER_TENSOR, "fp8_per_channel_per_token": PER_ROW, "fp8_pb_wo": WEIGHT_BLOCK,
    "mxfp8": _MXFP8,
}  # fmt: skip


def blocks_in(settings: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Empty where it names no FP8 form. dg_aot may have no recipe for one."""
    if size := settings.get("weight_block_size"):
        return [_block(size)]
    groups = settings.get("config_groups")
    schemes = groups.values() if isinstance(groups, Mapping) else ()
    weights = (scheme.get("weights") for scheme in schemes if isinstance(scheme, Mapping))
    found = _BY_MODELOPT_ALGORITHM.get(word(settings.get("quant_algo"))) or _BY_METHOD.get(
        word(settings.get("quant_method"))
    )
    return [found] if found else list(dict.fromkeys(filter(None, map(_compressed, weights))))


def suited_block(shapes: Iterable[Sequence[int]]) -> Block:
    """For a float model with these weights `[..., N, K]`.

    Loaders fuse and shard only whole blocks, so a checkpoint leaves any other weight in float.
    """
    sizes = [(math.prod(each), any(side % SCALE_BLOCK for side in each[-2:])) for each in shapes]
    ragged = sum(size for size, is_ragged in sizes if is_ragged)
    return PER_ROW if ragged > _MOST_RAGGED * sum(size for size, _ in sizes) else WEIGHT_BLOCK


def _compressed(weights: Any) -> tuple[Any, ...] | None:
    if not isinstance(weights, Mapping):
        return None
    if word(weights.get("type")) != "float" or word(weights.get("num_bits", 8)) != "8":
        return None
    if size := weights.get("block_structure"):
        return _block(size)
    size = weights.get("group_size") or 0
    if size == -1 or word(weights.get("strategy")) == "channel":
        return PER_ROW
    return _block([1, size]) if size else PER_TENSOR


def _block(size: Any) -> tuple[Any, ...]:
    sides = size.split("x") if isinstance(size, str) else size
    words = map(word, sides if isinstance(sides, (list, tuple)) else [sides])
    return tuple(int(each) if each.isdecimal() and len(each) < 10 else each[:20] for each in words)


def word(value: object) -> str:
    return str(getattr(value, "value", value)).strip().lower().removesuffix(".0")
