"""How a config divides its shared memory. Mirrors kernels/gemm/storage.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from dg_aot.formats import E4M3, FP16, SCALE_BLOCK, Scaling
from dg_aot.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from dg_aot.matmul.sm90.config import Config

_TILE_BYTES = 32  # of a tile's description
_ALL_BLOCKS = 1 << 24  # of the longest K
_SQUARE_BYTES = 1280  # the epilogue's 16 by 20 floats


class Storage(NamedTuple):
    scale_stage_blocks: int
    """Blocks of K whose scales are loaded together."""
    scale_stages: int
    staging_bytes: int
    """A warp's room for the epilogue."""
    has_store_warp: bool
    """Whether a warp of its own stores the results, which needs room to stage them all."""
    total_bytes: int
    """`sizeof(SharedStorage)`, which the kernel asserts."""


def plan_storage(config: Config) -> Storage:
    """The best division of shared memory that the stages leave room for, or else the smallest."""
    options = list(_options(config))
    return next((o for o in options if o.total_bytes <= config.smem_limit_bytes), options[-1])


def _options(config: Config) -> Iterator[Storage]:
    if config.is_gated and not config.promotes:
        yield _storage(config, _ALL_BLOCKS, 0)
        return
    if config.is_gated:
        blocks = 2 if config.is_narrow and config.tile_m > 16 else 4
        yield from (_storage(config, blocks, 0, spare) for spare in (2, 1))
        if config.is_narrow and config.stages > blocks:  # which still leaves it two
            yield _storage(config, blocks, 0, spare=0)
        return
    chunks = config.row_blocks * config.cols // config.chunk_cols
    counts = [count for count in range(chunks, 0, -1) if chunks % count == 0]
    if config.wants_long_unroll:
        yield _storage(config, 8, chunks)
    blocks = 8 if config.tile_m <= 32 else 4
    if config.format.scaling is Scaling.ROWS or not config.promotes:
        blocks = _ALL_BLOCKS
    elif config.format.scaling is Scaling.TOKENS:
        yield from (_storage(config, 2, count) for count in counts)
        return
    elif config.is_narrow:
        yield from (_storage(config, blocks // 2, count, spare=1) for count in counts)
        return
    yield from (_storage(config, blocks, count) for count in ([0] if config.is_packed else counts))
    if config.stages % blocks == 1:  # its last scale stage would be for that one stage
        yield _storage(config, blocks, 1, spare=1)


def _scales(config: Config, blocks: int) -> int:
    """The floats of the scaling policy's `Shared`."""
    if config.format.scaling is Scaling.ROWS:
        return config.tile_m + config.tile_n
    if not config.promotes:
        tokens = config.format.token_type
        has_scales = tokens is E4M3 or (tokens is FP16 and not config.is_gated)
        return config.tile_n + config.tile_m * has_scales
    if config.format.scaling is Scaling.TOKENS:
        return blocks * (config.tile_m + config.tile_n) + 4
    if config.is_chain and config.format.scaling is not Scaling.BLOCKS:
        slices = 4 if config.is_narrow else 1
        return blocks * (config.tile_m + 4 + slices * config.tile_n) - 4
    if config.format.scaling is Scaling.BLOCKS_AND_ROWS:
        return blocks * (config.tile_m + 4) - 4 + config.tile_n
    line = config.tile_m + 4 + round_up(config.granules, 4)
    return (
        4 * blocks * (line + 4 * (config.granule == 1)) if config.is_narrow else blocks * line - 4
    )


def _storage(
    config: Config, scale_stage_blocks: int, staged_chunks: int, spare: int = 2
) -> Storage:
    # Scales queue behind the stages' loads, so they must be asked for further ahead.
    scale_stages = ceil_div(config.stages, scale_stage_blocks) + spare
    if not config.promotes and not config.is_gated:  # its stages may hold several short tiles
        scale_stages = max(scale_stages, config.stages // 4 + 1)
    scale_stage_bytes = _TILE_BYTES + 4 * (config.tile_n + _scales(config, scale_stage_blocks))

    warp_cols, math_warps = config.row_blocks * config.cols, 4 * config.warpgroups
    storing_warps = ceil_div(math_warps, config.split_k)
    staging_bytes = staged_chunks * 32 * round_up(config.chunk_cols, 16)
    if config.is_gated and not config.promotes:
        staging_bytes = 1024
    elif config.is_gated:
        # All warps' maxima of two tiles and a run of 32 tokens, or a warp's results.
        maxima_bytes = round_up(ceil_div(8 * math_warps * config.tile_m, storing_warps), 128)
        run_bytes = 512 * (config.tile_m >= 64 and config.split_k == 1)
        staging_bytes = maxima_bytes + run_bytes if config.swap else 16 * SCALE_BLOCK
    elif config.is_packed and config.row_blocks == 2:
        staging_bytes = 2048
    elif config.is_packed or staging_bytes < _SQUARE_BYTES:
        staging_bytes = round_up(_SQUARE_BYTES, 512)
    inbox = storing_warps * (config.split_k - 1) * warp_cols * 64 or 16

    barriers = 8 * (2 * (config.stages + scale_stages + config.is_gated) + 5 + math_warps)
    buffers = config.stages * config.stage_bytes + storing_warps * staging_bytes + inbox
    total = round_up(buffers + scale_stages * scale_stage_bytes + barriers, 1024)
    has_store_warp = config.split_k == 1 and staged_chunks * config.chunk_cols == warp_cols
    has_store_warp &= not config.is_packed
    return Storage(scale_stage_blocks, scale_stages, staging_bytes, has_store_warp, total)
