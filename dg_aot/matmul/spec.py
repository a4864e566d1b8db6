"""The cubin of a GEMM config. Only integers go into its source."""

from __future__ import annotations

from functools import cache

from dg_aot.formats import Scaling
from dg_aot.kernel.spec import Kernels, KernelSpec, wgmma_prelude
from dg_aot.matmul.params import GatedExpertsParams, GatedParams, GemmParams
from dg_aot.matmul.row_layouts import Fusion
from dg_aot.matmul.sm90.config import NAME_PATTERN, Config
from dg_aot.matmul.sm90.space import generic_configs

_FILES = {
    (Fusion.PLAIN, Scaling.BLOCKS): "gemm",
    (Fusion.PLAIN, Scaling.ROWS): "gemm_rows",
    (Fusion.PLAIN, Scaling.NARROW): "gemm_narrow",
    (Fusion.GATED, Scaling.BLOCKS): "gated",
    (Fusion.MOE, Scaling.BLOCKS): "gated_experts",
}
"""The file under kernels/ for each fusion and scaling. Its stem also names the function."""
_PARAMS = {Fusion.PLAIN: GemmParams, Fusion.GATED: GatedParams, Fusion.MOE: GatedExpertsParams}


@cache
def gemm_spec(config: Config) -> KernelSpec:
    stem = _FILES[config.fusion, config.format.scaling]
    return outline_spec(config.name, config, stem, _PARAMS[config.fusion])


def outline_spec(name: str, config: Config, stem: str, params: type[GemmParams]) -> KernelSpec:
    """The spec of `dg_aot_<stem>` in `<stem>.cu`, a file that gives the GEMM's outline its
    policies."""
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
        "kGated": config.is_gated,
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


def tuned_kernels(*fusions: Fusion) -> Kernels:
    """The GEMM kernels with these fusions: the generic ones, and any that a table can name."""

    def generic() -> list[KernelSpec]:
        return [gemm_spec(config) for config in generic_configs() if config.fusion in fusions]

    def spec_named(name: str) -> KernelSpec | None:
        config = Config.parse(name) if NAME_PATTERN.fullmatch(name) else None
        return gemm_spec(config) if config and config.fusion in fusions else None

    return Kernels(generic, spec_named)
