"""How a config divides an SM's registers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dg_aot.formats import Scaling
from dg_aot.matmul.row_layouts import Fusion
from dg_aot.sizes import ceil_div

if TYPE_CHECKING:
    from dg_aot.matmul.sm90.config import Config

# (math warpgroups, CTAs per SM) -> registers of a math thread and of a producer thread. Together
# they use up the SM's 65,536. 0 means that the kernel needs no setmaxnreg.
REGISTERS = {
    (1, 1): (248, 0),
    (2, 1): (232, 40),
    (3, 1): (160, 32),
    (1, 2): (208, 48),
    (2, 2): (96, 48),
}
_SPARE_REGISTERS = 26  # a math thread's addresses, counters and barrier states


def share_registers(config: Config) -> tuple[int, int]:
    if config.is_gated and config.swap and config.tile_m <= (16 if config.is_packed else 32):
        # The producers need the registers more, except beside a scale for every 32 weights.
        is_tight = config.fusion is Fusion.MOE and config.is_narrow and config.weight_rows == 1
        return (184, 136) if is_tight else (168, 0)
    if config.fusion is Fusion.MOE and config.warpgroups == 2:
        return 224, 56  # for the tokens that it gathers
    if config.is_narrow and (config.warpgroups, config.ctas_per_sm) == (3, 1):
        return 152, 56  # for the scales
    return REGISTERS[config.warpgroups, config.ctas_per_sm]


def free_registers(config: Config, width: int) -> int:
    """Those that a math thread has left in a main loop with instructions of this width."""
    accumulators = config.row_blocks * config.cols // 2
    products, widened = width // 2 * (1 + config.overlap), 6 * config.is_packed
    if config.is_packed and config.overlap:
        products, widened = accumulators, 40 * config.row_blocks + 3 * width // 4
    used = accumulators + widened + (products + _scale_registers(config, width)) * config.promotes
    return config.registers[0] - used - _SPARE_REGISTERS


def _scale_registers(config: Config, width: int) -> int:
    if config.format.scaling in (Scaling.ROWS, Scaling.UNPROMOTED):
        return 0
    if config.format.scaling is Scaling.BLOCKS_AND_ROWS:
        return 0 if config.swap else 4
    if config.format.scaling is Scaling.TOKENS:
        return width // 4 - 18  # its loop needs few spare registers
    if config.swap or config.granule == 1:
        return width // 4 + 2 * config.is_narrow
    return 2 * ceil_div(config.granules * width, config.cols) - 2 * (
        config.is_narrow and config.is_gated
    )
