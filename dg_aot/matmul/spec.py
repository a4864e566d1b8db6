"""The cubin of a GEMM config. Only integers and fixed names go into its source."""

from __future__ import annotations

from ctypes import c_int32
from functools import cache
from typing import NamedTuple

from dg_aot.formats import BF16, E4M3, FP16, Format, Scaling
from dg_aot.kernel.spec import Kernels, KernelSpec, wgmma_prelude
from dg_aot.matmul.params import GatedExpertsParams, GatedParams, GemmParams
from dg_aot.matmul.row_layouts import Fusion
from dg_aot.matmul.sm90.config import NAME_PATTERN, Config
from dg_aot.matmul.sm90.space import generic_configs


class Policy(NamedTuple):
    name: str
    header: str
    """Its file under kernels/."""


_WEIGHTS = {
    "Fp8Weights": "gemm/weights/fp8.cuh",
    "Mxfp4ToFp8": "gemm/weights/mxfp4.cuh",
    "Mxfp4ToFloats": "gemm/weights/e2m1_floats.cuh",
    "Nvfp4ToFloats": "gemm/weights/e2m1_floats.cuh",
    "Int4ToFloats": "gemm/weights/int4_floats.cuh",
}
# By the tokens' type: the depth and types of a wgmma with widened rows, and its last operands.
_STEPS = {
    E4M3: ("k32.f32.e5m2.e4m3", "1, 1"),
    BF16: ("k16.f32.bf16.bf16", "1, 1, 0"),
    FP16: ("k16.f32.f16.f16", "1, 1, 0"),
}
_SCALINGS = {
    Scaling.BLOCKS: Policy("BlockScales", "gemm/scales/blocks.cuh"),
    Scaling.BLOCKS_AND_ROWS: Policy("BlockAndRowScales", "gemm/scales/blocks_and_rows.cuh"),
    Scaling.ROWS: Policy("RowScales", "gemm/scales/rows.cuh"),
    Scaling.UNPROMOTED: Policy("UnpromotedScales", "gemm/scales/unpromoted.cuh"),
    Scaling.NARROW: Policy("NarrowScales", "gemm/scales/narrow.cuh"),
    Scaling.TOKENS: Policy("TokenScales", "wgrad/token_scales.cuh"),
}
_FUSIONS = {
    Fusion.PLAIN: ("dg_aot_gemm", GemmParams),
    Fusion.GATED: ("dg_aot_gated", GatedParams),
    Fusion.MOE: ("dg_aot_gated_experts", GatedExpertsParams),
}


@cache
def gemm_spec(config: Config) -> KernelSpec:
    symbol, params = _FUSIONS[config.fusion]
    fusion = config.fusion.name.title()
    return outline_spec(config.name, config, "gemm", params, DG_SYMBOL=symbol, DG_FUSION=fusion)


def outline_spec(
    name: str,
    config: Config,
    stem: str,
    params: type[GemmParams],
    scaling: Policy | None = None,
    **names: str,
) -> KernelSpec:
    """The spec of the kernel in `<stem>.cu`, a file that gives the GEMM's outline a fusion. The
    prelude includes and names the format's two policies, and defines the macros in `names`."""
    weights, scaling = _weights_of(config.format), scaling or _SCALINGS[config.format.scaling]
    includes = "".join(f'\n#include "{policy.header}"' for policy in (weights, scaling))
    defaults = {"DG_SYMBOL": f"dg_aot_{stem}", "DG_WEIGHTS": weights.name}
    names = defaults | {"DG_SCALING": scaling.name} | names
    if config.is_packed:
        types, flags = _STEPS[config.format.token_type]
        names |= {"DG_STEP_TYPES": f'"{types}"', "DG_STEP_FLAGS": f'"{flags}"'}
    constants = {
        "kTileM": config.tile_m,
        "kTileN": config.tile_n,
        "kTileK": config.format.tile_k,
        "kHasFp16Tokens": config.format.token_type is FP16,
        "kWarpgroups": config.warpgroups,
        "kStages": config.stages,
        "kClusterM": config.cluster_m,
        "kClusterN": config.cluster_n,
        "kSplitK": config.split_k,
        "kSwap": config.swap,
        "kIsPacked": config.is_packed,
        "kEvenStep": config.even_step,
        "kOverlap": config.overlap,
        "kGated": config.is_gated,
        "kWeightRows": config.weight_rows,
        "kSubtiles": config.has_subtiles,
        "kRowSubtiles": config.has_row_subtiles,
        "kCtasPerSm": config.ctas_per_sm,
        "kWgmmaCols": config.wgmma_cols,
        "kWidths": c_int32(sum(1 << width // 8 - 1 for width in config.widths)).value,
        "kWidensAhead": config.widens_ahead,
        "kEarlyScales": config.early_scales,
        "kUnrollBlocks": config.unroll_blocks,
        "kScaleStages": config.storage.scale_stages,
        "kScaleStageBlocks": config.storage.scale_stage_blocks,
        "kChunkCols": config.chunk_cols,
        "kStagingBytes": config.storage.staging_bytes,
        "kSmemBytes": config.smem_bytes,
        "kMathRegisters": config.registers[0],
        "kProducerRegisters": config.registers[1],
    }
    return KernelSpec(
        name,
        f"{stem}.cu",
        {names["DG_SYMBOL"]: params},
        config.threads,
        config.smem_bytes,
        prelude=wgmma_prelude(config.widths, constants, **names) + includes,
        math_registers=config.registers[0] if config.registers[1] else 0,
    )


def _weights_of(format: Format) -> Policy:
    name = format.widening or "Fp8Weights"
    return Policy(name, _WEIGHTS[name])


def tuned_kernels(*fusions: Fusion) -> Kernels:
    """The GEMM kernels with these fusions: the generic ones, and any that a table can name."""

    def generic() -> list[KernelSpec]:
        return [gemm_spec(config) for config in generic_configs() if config.fusion in fusions]

    def spec_named(name: str) -> KernelSpec | None:
        config = Config.parse(name) if NAME_PATTERN.fullmatch(name) else None
        return gemm_spec(config) if config and config.fusion in fusions else None

    return Kernels(generic, spec_named)
