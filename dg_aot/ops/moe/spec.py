"""A mixture of experts' own cubins, which serve every shape with no tuning.

kernels/moe.cu goes around two tuned GEMMs. At a few tokens, moe_up.cu and moe_down.cu do it all.
"""

from __future__ import annotations

from functools import cache

from dg_aot.kernel.spec import Kernels, KernelSpec
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.spec import outline_spec
from dg_aot.ops.moe.params import DownParams, RouteParams, SpreadParams, SumParams, UpParams
from dg_aot.ops.quantize.spec import QUANTIZE_SPEC, Conversion

ROUTE_SYMBOLS = {
    Conversion.ROWS: "dg_aot_moe_route",
    Conversion.FEW_ROWS: "dg_aot_moe_route_few_rows",
    Conversion.NARROW: "dg_aot_moe_route_narrow",
    Conversion.WHOLE: "dg_aot_moe_route_whole",
}
COUNT_SYMBOL, SPREAD_SYMBOL, SUM_SYMBOL = "dg_aot_moe_count", "dg_aot_moe_spread", "dg_aot_moe_sum"

MOE_SPEC = KernelSpec(
    "moe",
    "moe.cu",
    {
        **dict.fromkeys((COUNT_SYMBOL, *ROUTE_SYMBOLS.values()), RouteParams),
        SPREAD_SYMBOL: SpreadParams,
        SUM_SYMBOL: SumParams,
    },
    threads=QUANTIZE_SPEC.threads,
)

UP_CONFIGS = tuple(
    Config.parse(f"m16n256-w2-s5{split}-swap-overlap-gated") for split in ("", "-k2", "-k4")
)
DOWN_CONFIGS = tuple(
    Config.parse(f"m16n64-w1-s10{split}-swap-overlap-half") for split in ("", "-k2", "-k4", "-k8")
)


@cache
def up_spec(config: Config) -> KernelSpec:
    return outline_spec(f"moe-up-{config}", config, "moe_up", UpParams)


@cache
def down_spec(config: Config) -> KernelSpec:
    return outline_spec(
        f"moe-down-{config}", config, "moe_down", DownParams, DG_SCALING="ChainScales"
    )


KERNELS = Kernels.fixed(
    lambda: (MOE_SPEC, *map(up_spec, UP_CONFIGS), *map(down_spec, DOWN_CONFIGS))
)
