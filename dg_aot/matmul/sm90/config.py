"""How a GEMM kernel is built, and what that takes of an SM."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache, cached_property

from dg_aot.errors import InputValueError
from dg_aot.formats import (
    BLOCKWISE,
    DEFAULT,
    FORMATS,
    LINE_BYTES,
    SCALE_BLOCK,
    TOKEN_BLOCK,
    Format,
    Packing,
    Scaling,
)
from dg_aot.matmul.row_layouts import Fusion
from dg_aot.matmul.sm90.storage import Storage, plan_storage
from dg_aot.sizes import ceil_div, round_up

MAX_CLUSTER = 8
MAX_STAGES = 24

# An SM has 228 KB of shared memory, of which the driver keeps 1 KB for each resident CTA.
_SM_SMEM_BYTES = 228 * 1024
_LIST_BYTES = 2048  # of static shared memory, for a mixture of experts' tokens or experts

# (math warpgroups, CTAs per SM) -> registers of a math thread and of a producer thread. Together
# they use up the SM's 65,536. 0 means that the kernel needs no setmaxnreg.
_REGISTERS = {
    (1, 1): (248, 0),
    (2, 1): (232, 40),
    (3, 1): (160, 32),
    (1, 2): (208, 48),
    (2, 2): (96, 48),
}
_SPARE_REGISTERS = 26  # a math thread's addresses, counters and barrier states

NAME_PATTERN = re.compile(
    r"m(\d{1,3})n(\d{1,3})-w(\d)-s(\d{1,2})(?:-c(\d)x(\d))?(?:-k(\d))?(-swap)?(-overlap)?(-half)?"
    rf"(?:-(gated|moe))?(?:-({'|'.join(name for name in FORMATS if name != DEFAULT)}))?",
    re.ASCII,
)


@dataclass(frozen=True, order=True)
class Config:
    """One kernel, which serves any M, N, K and output type, and any operation of its fusion."""

    tile_m: int
    tile_n: int
    warpgroups: int
    stages: int
    cluster_m: int = 1
    """CTAs along M that share, by multicast, a tile of the weights."""
    cluster_n: int = 1
    """CTAs along N that share a tile of the tokens."""
    split_k: int = 1
    swap: bool = False
    """The weights take wgmma's 64 rows, and the tokens its columns."""
    overlap: bool = False
    """A warpgroup promotes one product while its next one runs."""
    ctas_per_sm: int = 1
    """With 2, a CTA takes half an SM, so that the next kernel can start beside it."""
    fusion: Fusion = Fusion.PLAIN
    format: Format = BLOCKWISE
    is_chain: bool = False
    """K runs through several experts, as in kernels/moe_down.cu. No table names such a config."""

    @cached_property
    def name(self) -> str:
        """The config as text, as tuned tables store it."""
        parts = [f"m{self.tile_m}n{self.tile_n}", f"w{self.warpgroups}", f"s{self.stages}"]
        optional = (
            (f"c{self.cluster_m}x{self.cluster_n}", self.cluster_m * self.cluster_n > 1),
            (f"k{self.split_k}", self.split_k > 1),
            ("swap", self.swap),
            ("overlap", self.overlap),
            ("half", self.ctas_per_sm == 2),
            (self.fusion.name.lower(), self.is_gated),
            (self.format.name, self.format.name != DEFAULT),
        )
        return "-".join(parts + [text for text, present in optional if present])

    def __str__(self) -> str:
        return self.name

    @staticmethod
    @cache
    def parse(name: str) -> Config:
        match = NAME_PATTERN.fullmatch(name)
        if match is None:
            raise InputValueError(f"{name!r} is no config; one looks like 'm128n128-w2-s5-c2x1'")
        m, n, groups, stages, across_m, across_n, split = (int(x or 1) for x in match.groups()[:7])
        swap, overlap, half = (x is not None for x in match.groups()[7:10])
        sizes = m, n, groups, stages, across_m, across_n, split
        fusion = Fusion[(match[11] or "plain").upper()]
        config = Config(*sizes, swap, overlap, 1 + half, fusion, FORMATS[match[12] or DEFAULT])
        if flaw := config.flaw():
            raise InputValueError(f"config {name!r} cannot run: {flaw}")
        return config

    def flaw(self) -> str | None:
        """The first hardware rule that this config breaks."""
        if (self.warpgroups, self.ctas_per_sm) not in _REGISTERS:
            return "an SM cannot hold that many warpgroups"
        if not 1 <= self.cluster_size <= MAX_CLUSTER:
            return f"a cluster has 1 to {MAX_CLUSTER} CTAs"
        if not (0 < self.tile_m <= 256 and 0 < self.tile_n <= 256):
            return "a tile's sides are 8 to 256"
        if self.rows % (64 * self.warpgroups) or self.tile_n % 16:
            return "each warpgroup takes a multiple of 64 rows, and tile_n is a multiple of 16"
        if self.tile_m % 16 and self.tile_m != 8:
            return "tile_m is 8 or a multiple of 16"
        if self.tile_m % (8 * self.cluster_n) or self.tile_n % (8 * self.cluster_m):
            return "each CTA of a cluster loads a multiple of 8 rows"
        if self.is_gated and (flaw := self._gated_flaw()):
            return flaw
        if self.is_packed and (not self.swap or self.cluster_m > 1):
            return "4-bit weights are wgmma's rows, and no cluster shares them"
        if self.is_packed and self.row_blocks > 2:
            return "with 4-bit weights, a warpgroup takes at most 128 rows"
        if self.overlap and not self.promotes:
            return f"the recipe {self.format} has no promotion to overlap"
        if not self.wgmma_cols:
            return "the accumulators do not fit in the registers"
        if self.is_narrow and self.granule == 1 and not self.swap and self.wgmma_cols % 16:
            return "1x32 scales are read for 16 columns at a time"
        if not 2 <= self.stages <= MAX_STAGES or self.smem_bytes > self.smem_limit_bytes:
            return "the stages do not fit in shared memory"
        return None

    def suits_depth(self, k_blocks: int) -> bool:
        """Whether each split of K gets a block. A CTA without one would wait for ever."""
        return self.is_chain or self.split_k <= max(k_blocks, 1)

    def _gated_flaw(self) -> str | None:
        if self.format.in_moe is not self.format:
            return f"the recipe {self.format} uses the gated kernels of {self.format.in_moe}"
        takes_its_results = self.format.has_float_tokens or self.format.token_block == TOKEN_BLOCK
        if self.fusion is Fusion.GATED and not takes_its_results:
            return f"a gated kernel's result has 1×128 scales, which {self.format} does not take"
        if self.tile_n != 2 * SCALE_BLOCK or self.row_blocks != 1 + self.swap:
            return (
                "a gated tile is 256 wide, with two warpgroups if swapped, else one for 64 tokens"
            )
        if self.cluster_size != (self.split_k if self.swap else min(self.cluster_m, 2)):
            return "a gated cluster splits K if it is swapped, and is otherwise 2x1"
        if self.fusion is Fusion.MOE and self.tile_m % 16:
            return "tokens are gathered 16 at a time"
        return None

    @cached_property
    def is_gated(self) -> bool:
        return self.fusion is not Fusion.PLAIN

    @cached_property
    def is_narrow(self) -> bool:
        return self.format.scaling is Scaling.NARROW

    @cached_property
    def is_packed(self) -> bool:
        """Whether the weights are widened in registers."""
        return self.format.packing is Packing.FRAGMENTS

    @cached_property
    def promotes(self) -> bool:
        """If not, the tensor cores add straight to the accumulators."""
        return self.is_chain or self.format.is_promoted

    @cached_property
    def weight_rows(self) -> int:
        """The rows of the weights that share a scale."""
        return self.format.weight_block[0] or 1

    @cached_property
    def rows(self) -> int:
        return self.tile_n if self.swap else self.tile_m

    @cached_property
    def cols(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    @cached_property
    def row_blocks(self) -> int:
        return self.rows // (64 * self.warpgroups)

    @cached_property
    def cluster_tile_m(self) -> int:
        return self.tile_m * self.cluster_m

    @cached_property
    def cluster_tile_n(self) -> int:
        return self.tile_n * self.cluster_n

    @cached_property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @cached_property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @cached_property
    def registers(self) -> tuple[int, int]:
        if self.is_gated and self.swap and self.tile_m <= (16 if self.is_packed else 32):
            # The producers need the registers more, except beside a scale for every 32 weights.
            is_tight = self.fusion is Fusion.MOE and self.is_narrow and self.weight_rows == 1
            return (184, 136) if is_tight else (168, 0)
        if self.fusion is Fusion.MOE and self.warpgroups == 2:
            return 224, 56  # for the tokens that it gathers
        if self.is_narrow and (self.warpgroups, self.ctas_per_sm) == (3, 1):
            return 152, 56  # for the scales
        return _REGISTERS[self.warpgroups, self.ctas_per_sm]

    @cached_property
    def granule(self) -> int:
        """The run of a tile's weights that always shares one scale."""
        run = self.gate_multiple if self.is_gated else self.tile_n & -self.tile_n
        return min(run, self.weight_rows)

    @cached_property
    def gate_multiple(self) -> int:
        """A gated kernel's up projection must start on a multiple of this many rows."""
        return 16 if self.swap else 64

    @cached_property
    def granules(self) -> int:
        return self.tile_n // self.granule

    @cached_property
    def wgmma_cols(self) -> int:
        """The widest instruction whose products fit beside the accumulators; 0 if none does."""
        counts = (1,) if self.is_packed else (1, 2)
        widths = (self.cols // parts for parts in counts if self.cols % (8 * parts) == 0)
        return next((width for width in widths if self._free_registers(width) >= 0), 0)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The instructions' widths. With 4-bit weights, a tile takes the least that has room for
        its tokens."""
        top = self.wgmma_cols
        narrower = {8, 16, 32, 48} if top <= 64 else {*range(32, top, 32)}
        if step := self.even_step:  # tiles that share their tokens are over half full
            narrower |= {width for width in range(step, top, step) if 2 * width > top}
        return *sorted(width for width in narrower if width < top and self.is_packed), top

    @cached_property
    def even_step(self) -> int:
        """In the grouped layout, an expert's tiles share its tokens evenly, in multiples of this.
        With 0, all but the last are full."""
        if not self.is_packed or self.tile_m <= 64:
            return 0
        return 16 if self.tile_m <= 160 and not self.promotes else 32

    @cached_property
    def widens_ahead(self) -> bool:
        """Whether a thread has the registers to widen whole units of weights ahead of their use."""
        registers = self.registers[0]
        room = 64 if registers >= 200 else 16 if registers >= 160 else 8
        return self.is_packed and self.row_blocks * self.cols // 2 <= room

    @cached_property
    def early_scales(self) -> int:
        """How many tokens' scales a thread may read before a product ends, where the weights' are
        applied at the end. It reads the others as it promotes."""
        if self.is_packed and self.overlap:
            return self.wgmma_cols // 4
        return max(self._free_registers(self.wgmma_cols) - 8, 0) // 2 * 2 if self.swap else 2

    def _free_registers(self, width: int) -> int:
        accumulators = self.row_blocks * self.cols // 2
        products, widened = width // 2 * (1 + self.overlap), 6 * self.is_packed
        if self.is_packed and self.overlap:
            products, widened = accumulators, 40 * self.row_blocks + 3 * width // 4
        used = accumulators + widened + (products + self._scale_registers(width)) * self.promotes
        return self.registers[0] - used - _SPARE_REGISTERS

    def _scale_registers(self, width: int) -> int:
        if self.format.scaling in (Scaling.ROWS, Scaling.UNPROMOTED):
            return 0
        if self.format.scaling is Scaling.BLOCKS_AND_ROWS:
            return 0 if self.swap else 4
        if self.format.scaling is Scaling.TOKENS:
            return width // 4 - 18  # its loop needs few spare registers
        if self.swap or self.granule == 1:
            return width // 4 + 2 * self.is_narrow
        return 2 * ceil_div(self.granules * width, self.cols) - 2 * (
            self.is_narrow and self.is_gated
        )

    @cached_property
    def has_subtiles(self) -> bool:
        """Whether two CTAs can share out a tile, to fill the last wave."""
        if self.is_gated:
            return self.fusion is Fusion.GATED and self.rows == 128 and self.cluster_size == 1
        is_two_products = not self.swap and self.row_blocks == 1 and self.wgmma_cols < self.cols
        return is_two_products and self.wgmma_cols % self.chunk_cols == 0 and self.cluster_m <= 2

    @cached_property
    def has_row_subtiles(self) -> bool:
        """Whether they can do so by its rows, where each warpgroup has two blocks of those."""
        return (
            self.format.scaling is Scaling.TOKENS and self.row_blocks == 2 and self.cluster_m == 1
        )

    def last_wave_has_subtiles(self, tiles: int, clusters: int) -> bool:
        can_share = self.has_subtiles or self.has_row_subtiles
        return can_share and 0 < 2 * (tiles % clusters) <= clusters

    @cached_property
    def box_m(self) -> int:
        """The tokens that TMA loads at once."""
        return self.tile_m // self.cluster_n

    @cached_property
    def box_n(self) -> int:
        """The rows of the weights that TMA loads at once."""
        return self.tile_n // (2 if self.has_subtiles or self.is_gated else self.cluster_m)

    @cached_property
    def wants_long_unroll(self) -> bool:
        """Whether the products are so short that moving on to the next scale stage costs time."""
        is_plain = not self.swap and self.cluster_size == self.ctas_per_sm == 1
        is_plain &= self.format.scaling in (Scaling.BLOCKS, Scaling.BLOCKS_AND_ROWS)
        return is_plain and self.rows == 64 * self.warpgroups == 128 and self.cols <= 96

    @cached_property
    def unroll_blocks(self) -> int:
        """Blocks of K in one iteration of the main loop. Unrolling it further takes registers."""
        if self.is_narrow and self.is_gated and not self.swap:
            return 1
        if self.wants_long_unroll or self.format.scaling in (Scaling.NARROW, Scaling.TOKENS):
            return self.storage.scale_stage_blocks
        if self.is_packed:  # its blocks are long, and it has a loop for each width
            return 1 + self.overlap
        is_roomy = (
            self._free_registers(self.wgmma_cols) >= 8 * (not self.is_gated)
            and self.row_blocks == 1
        )
        return 4 if is_roomy else 2

    @cached_property
    def chunk_cols(self) -> int:
        """The columns of one TMA store: a swizzle's width where that divides the tile."""
        return next((width for width in (64, 32) if self.cols % width == 0), self.cols)

    @cached_property
    def stage_bytes(self) -> int:
        return round_up(self.tile_m * LINE_BYTES + self.weight_bytes, 1024)

    @cached_property
    def weight_bytes(self) -> int:
        """The weights' part of a stage."""
        return self.format.weight_bytes(self.tile_n * self.format.tile_k)

    @cached_property
    def smem_limit_bytes(self) -> int:
        return _SM_SMEM_BYTES // self.ctas_per_sm - 1024 - _LIST_BYTES * self.is_gated

    @cached_property
    def storage(self) -> Storage:
        return plan_storage(self)

    @cached_property
    def smem_bytes(self) -> int:
        return self.storage.total_bytes
