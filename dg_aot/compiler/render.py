"""Turns a config into CUDA source. Only integers are written into it."""

from __future__ import annotations

from dg_aot.compiler.source import Source, kernel_files
from dg_aot.plan.config import Config

GEMM_KERNEL = "dg_aot_gemm"


def render_gemm(config: Config, *, watchdog: bool = False) -> Source:
    """With `watchdog`, a barrier that waits for a second traps instead of hanging."""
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
        "kSubtiles": config.halves_tiles,
        "kCtasPerSm": config.ctas_per_sm,
        "kWgmmaCols": config.wgmma_cols,
        "kUnrollBlocks": config.batch_blocks,
        "kScaleStages": config.storage.slabs,
        "kScaleStageBlocks": config.storage.slab_blocks,
        "kChunkCols": config.chunk_cols,
        "kStagingBytes": config.storage.staging_bytes,
        "kSmemBytes": config.smem_bytes,
        "kMathRegisters": config.registers[0],
        "kProducerRegisters": config.registers[1],
    }
    lines = ["#define DG_WATCHDOG"] if watchdog else []
    lines += _wgmma_macros(config.wgmma_cols)
    lines.append("struct Config {")
    lines += [f"  static constexpr int {name} = {value:d};" for name, value in constants.items()]
    lines.append("};")
    return _with_prelude("gemm.cu", lines)


def render_quantize() -> Source:
    return _with_prelude("quantize.cu", [])


def _wgmma_macros(cols: int) -> list[str]:
    count = cols // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return [
        f'#define DG_WGMMA_COLS "{cols}"',
        f'#define DG_WGMMA_REGISTERS "{registers}"',
        f"#define DG_WGMMA_OUTPUTS(d) {outputs}",
        *(f'#define DG_WGMMA_IN{i} "%{count + i}"' for i in range(2)),
    ]


def _with_prelude(file_name: str, prelude: list[str]) -> Source:
    files = kernel_files()
    headers = tuple((name, text) for name, text in files.items() if name.endswith(".cuh"))
    text = "\n".join([*prelude, f'#line 1 "{file_name}"', files[file_name]])
    return Source(file_name, text, headers)
