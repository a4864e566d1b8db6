"""A mixture of experts' own cubins, which serve every shape with no tuning.

kernels/moe.cu goes around two tuned GEMMs. At a few tokens, moe_up.cu and moe_down.cu do it all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

from dg_aot.formats import FORMATS, Format, Scaling
from dg_aot.kernel.spec import Kernels, KernelSpec
from dg_aot.matmul.row_layouts import Fusion
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.spec import Policy, outline_spec
from dg_aot.ops.moe.params import DownParams, RouteParams, SumParams, UpParams
from dg_aot.ops.quantize.spec import QUANTIZE_SPEC, Conversion

ROUTE_SYMBOLS = {
    Conversion.ROWS: "dg_aot_moe_route",
    Conversion.FEW_ROWS: "dg_aot_moe_route_few_rows",
    Conversion.WHOLE: "dg_aot_moe_route_whole",
}
COUNT_SYMBOL, SUM_SYMBOL = "dg_aot_moe_count", "dg_aot_moe_sum"

MOE_SPEC = KernelSpec(
    "moe",
    "moe.cu",
    {
        **dict.fromkeys((COUNT_SYMBOL, *ROUTE_SYMBOLS.values()), RouteParams),
        SUM_SYMBOL: SumParams,
    },
    threads=QUANTIZE_SPEC.threads,
)

FEW_TOKENS = 16

_CHAIN_SCALINGS = {
    Scaling.BLOCKS: "ChainBlockScales",
    Scaling.BLOCKS_AND_ROWS: "ChainRowScales",
    Scaling.UNPROMOTED: "ChainRowScales",
    Scaling.NARROW: "ChainNarrowScales",
}
_UP = Config(FEW_TOKENS, 256, 2, 5, swap=True, overlap=True, fusion=Fusion.GATED)
_DOWN = Config(FEW_TOKENS, 64, 1, 10, swap=True, overlap=True, ctas_per_sm=2, is_chain=True)
_WIDE_DOWN = replace(_DOWN, tile_m=8, tile_n=128, warpgroups=2)  # widening needs more warps
_FLOAT_UP = replace(_UP, overlap=False)

# For each format and each of the two launches: the tile, its stages and the splits of K.
_FEW_TOKEN_KERNELS = {
    "128x128": ((_UP, 5, (1, 2, 4)), (_DOWN, 10, (1, 2, 4, 8))),
    "mxfp8": ((_UP, 5, (1, 2, 4)), (_DOWN, 9, (1, 2, 4, 8))),
    "mxfp4": ((_UP, 9, (1, 2, 4)), (_WIDE_DOWN, 8, (1, 2, 4, 5, 8))),
    **dict.fromkeys(
        ("mxfp4-bf16", "nvfp4-bf16", "int4-bf16"),
        ((_FLOAT_UP, 16, (1, 2, 4)), (_WIDE_DOWN, 13, (1, 2, 4, 5, 8))),
    ),
    "32x32": ((_UP, 5, (1, 2)), (_DOWN, 8, (1, 4))),
    "1x32": ((_UP, 5, (1, 2)), (_DOWN, 8, (1, 4))),
}


def _variants(format: Format, tile: Config, stages: int, splits: Iterable[int]) -> list[Config]:
    return [replace(tile, stages=stages, split_k=split, format=format) for split in splits]


UP_CONFIGS, DOWN_CONFIGS = (
    {
        FORMATS[name]: _variants(FORMATS[name], *launches[turn])
        for name, launches in _FEW_TOKEN_KERNELS.items()
    }
    for turn in range(2)
)


def most_tokens(up: Format, down: Format) -> int:
    """The tokens that the two launches take. With 4-bit weights, the passes are faster beyond 8."""
    return _WIDE_DOWN.tile_m if up.widening or down.widening else FEW_TOKENS


@cache
def up_spec(config: Config) -> KernelSpec:
    return outline_spec(f"moe-up-{config}", config, "moe_up", UpParams)


@cache
def down_spec(config: Config) -> KernelSpec:
    scaling = Policy(_CHAIN_SCALINGS[config.format.scaling], "moe/chain.cuh")
    return outline_spec(f"moe-down-{config}", config, "moe_down", DownParams, scaling)


def _specs() -> Iterator[KernelSpec]:
    yield MOE_SPEC
    yield from map(up_spec, itertools.chain(*UP_CONFIGS.values()))
    yield from map(down_spec, itertools.chain(*DOWN_CONFIGS.values()))


KERNELS = Kernels.fixed(_specs)
