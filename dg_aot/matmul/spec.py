"""The family of the tuned GEMMs: a cubin for each config. Only integers go into its source."""

from __future__ import annotations

from functools import cache

from dg_aot.formats import DEFAULT
from dg_aot.kernel.spec import Family, KernelSpec, wgmma_prelude
from dg_aot.matmul.params import GatedExpertsParams, GatedParams, GemmParams
from dg_aot.matmul.sm90.config import NAME_PATTERN, Config
from dg_aot.matmul.sm90.space import generic_configs

# By a config's kind: its file under kernels/, which also names the function, and its argument.
_KINDS = {
    "": ("gemm", GemmParams),
    "gated": ("gated", GatedParams),
    "moe": ("gated_experts", GatedExpertsParams),
}


@cache
def gemm_spec(config: Config) -> KernelSpec:
    stem, params = _KINDS[config.kind]
    if config.recipe != DEFAULT:
        stem = "gemm_narrow" if config.is_narrow else "gemm_rows"
    return outline_spec(config.name, config, stem, params)


def outline_spec(name: str, config: Config, stem: str, params: type[GemmParams]) -> KernelSpec:
    """Of the kernel `dg_aot_<stem>` in `<stem>.cu`, which gives the GEMM's outline its policies."""
    constants = {
        "kTileM": config.tile_m,
        "kTileN": config.tile_n,
        "kWarpgroups": config.warpgroups,
        "kStages": config.stages,
        "kClusterM": config.cluster_m,
        "kClusterN": config.cluster_n,
        "kSplitK": config.split_k,
        "kSwap": config.swap,
        "kOverlap": config.overlap,
        "kGated": bool(config.kind),
        "kWeightRows": config.weight_rows,
        "kSubtiles": config.has_subtiles,
        "kRowSubtiles": config.has_row_subtiles,
        "kCtasPerSm": config.ctas_per_sm,
        "kWgmmaCols": config.wgmma_cols,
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
        {f"dg_aot_{stem}": params},
        config.threads,
        config.smem_bytes,
        prelude=wgmma_prelude(config.wgmma_cols, constants),
        math_registers=config.registers[0] if config.registers[1] else 0,
    )


def _spec_named(name: str) -> KernelSpec | None:
    return gemm_spec(Config.parse(name)) if NAME_PATTERN.fullmatch(name) else None


GEMM = Family("gemm", lambda: map(gemm_spec, generic_configs()), _spec_named)
