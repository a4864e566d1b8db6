"""What the host knows of a weight format, and of the gate between an MLP's two projections.

Code asks a `Format` for its properties, and never compares its name. To add a format, add its
record to `FORMATS`, its policies to matmul/spec.py, and its configs to space.txt. A
prepared format also needs a codec in weights/.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from dg_aot.errors import InputValueError
from dg_aot.sizes import ceil_div

Block = tuple[int | None, int | None]
"""The rows and columns of the values that share a scale. None means the whole side."""

SCALE_BLOCK, NARROW_BLOCK = 128, 32
TOKEN_BLOCK: Block = (1, SCALE_BLOCK)
WEIGHT_BLOCK: Block = (SCALE_BLOCK, SCALE_BLOCK)
PER_ROW: Block = (1, None)
PER_TENSOR: Block = (None, None)


class NumberType(NamedTuple):
    """The type of a stored value or scale."""

    name: str
    bits: int


E4M3, E8M0, FP32 = NumberType("e4m3", 8), NumberType("e8m0", 8), NumberType("fp32", 32)
E2M1, INT4 = NumberType("e2m1", 4), NumberType("int4", 4)
BF16, FP16 = NumberType("bf16", 16), NumberType("fp16", 16)
LINE_BYTES = 128
"""A token's part of one stage of the GEMM, which is one block of K."""


class Packing(Enum):
    """How the values of a weight lie in memory."""

    PLAIN = auto()
    """One tensor element for each value, in the order of K, as in a `(data, scale)` pair."""
    FRAGMENTS = auto()
    """Units of 16 rows by 64 of K, in the order of a warp's registers. See weights/mxfp4.py,
    and for float tokens weights/units.py."""


UNIT_ROWS, UNIT_K, UNIT_BYTES, LONG_UNIT_BYTES = 16, 64, 544, 576
"""A unit of `Packing.FRAGMENTS`: 512 bytes of values, and 32 or 64 of scales."""


class Scaling(Enum):
    """Which of the GEMM's policies loads and applies the scales."""

    BLOCKS = auto()
    """The main loop promotes each 128 values of K, with one scale for many rows of weights."""
    NARROW = auto()
    """The main loop promotes each 32 values of K."""
    ROWS = auto()
    """The main loop has no scales. They are applied once, to the finished sums."""
    TOKENS = auto()
    """The main loop promotes each 128 values of K, with a scale for each row of both operands."""
    BLOCKS_AND_ROWS = auto()
    """The main loop promotes each 128 values of K by the tokens' scales. The scale of each row of
    weights is applied to the finished sums."""
    UNPROMOTED = auto()
    """The tensor cores sum all of K. A scale for each row of weights, and for each FP8 token, is
    applied to the finished sums."""


@dataclass(frozen=True, order=True)
class Format:
    """A weight format, and the tokens that it is multiplied with. The name identifies it."""

    name: str
    """Stored in configs' names, and as the `recipe` of tables and tuning results."""
    scaling: Scaling = field(compare=False)
    weight_blocks: tuple[Block, ...] = field(compare=False)
    """The values that share a scale. Kernels read the first kind of block, and take the second,
    one scale for a whole matrix, as a row stride of 0."""
    token_blocks: tuple[Block, ...] = field(compare=False)
    scale_types: tuple[NumberType, ...] = field(default=(FP32,), compare=False)
    """Kernels read these in place, and tuning uses the first. Other types are copied to FP32."""
    value_type: NumberType = field(default=E4M3, compare=False)
    token_type: NumberType = field(default=E4M3, compare=False)
    packing: Packing = field(default=Packing.PLAIN, compare=False)
    is_prepared: bool = field(default=False, compare=False)
    """Whether its weights come from `prepare_weights`. A `(data, scale)` pair never has it."""
    unit_bytes: int = field(default=0, compare=False)
    """The size of its largest unit, if it has `Packing.FRAGMENTS`."""
    widening: str = field(default="", compare=False)
    """The kernels' policy that decodes those units."""
    least_group: int = field(default=NARROW_BLOCK, compare=False)
    """The fewest weights that share a scale in such units' checkpoint."""
    ordinary_codes: int = field(default=0, compare=False)
    """Two bytes that, repeated, are sound scales of such a unit. Tuning makes its weights so."""

    def __str__(self) -> str:
        return self.name

    @property
    def weight_block(self) -> Block:
        return self.weight_blocks[0]

    @property
    def token_block(self) -> Block:
        return self.token_blocks[0]

    @property
    def reads_e8m0(self) -> bool:
        return E8M0 in self.scale_types

    @property
    def has_float_tokens(self) -> bool:
        """If so, tokens are multiplied as they are, and have no scales."""
        return self.token_type.bits == 16

    @property
    def is_promoted(self) -> bool:
        """If not, its gated kernels write 16-bit floats, and no scales."""
        return self.scaling is not Scaling.UNPROMOTED

    @property
    def tile_k(self) -> int:
        """The values in a block of K."""
        return 8 * LINE_BYTES // self.token_type.bits

    @property
    def in_moe(self) -> Format:
        """The format whose kernels serve these weights in `moe`, which quantises in 1×128."""
        return MXFP8 if self.scaling is Scaling.ROWS else self

    @property
    def in_moe_down(self) -> Format:
        """The same for the second GEMM, whose float tokens are always BF16."""
        return FORMATS[self.name.replace(FP16.name, BF16.name)].in_moe

    @property
    def as_quantized(self) -> Format:
        """The format that says which FP8 tokens its GEMMs take, and `gated_gemm` returns."""
        return INT4_FP8 if self.has_float_tokens else self

    def weight_bytes(self, values: int) -> int:
        if self.packing is Packing.FRAGMENTS:
            return values * self.unit_bytes // (UNIT_ROWS * UNIT_K)
        return values * self.value_type.bits // 8

    def token_bytes(self, values: int) -> int:
        return values * self.token_type.bits // 8


_NARROW_ROW, _NARROW_SQUARE = (1, NARROW_BLOCK), (NARROW_BLOCK, NARROW_BLOCK)

BLOCKWISE = Format("128x128", Scaling.BLOCKS, (WEIGHT_BLOCK,), (TOKEN_BLOCK,))
ROWWISE = Format("row", Scaling.ROWS, (PER_ROW, PER_TENSOR), (PER_ROW, PER_TENSOR))
MXFP8 = Format(
    "mxfp8",
    Scaling.BLOCKS_AND_ROWS,
    (PER_ROW,),
    (TOKEN_BLOCK, PER_ROW, PER_TENSOR),  # the last two as a column stride of 0
    is_prepared=True,
)
MXFP4 = replace(
    MXFP8,
    name="mxfp4",
    value_type=E2M1,
    packing=Packing.FRAGMENTS,
    unit_bytes=UNIT_BYTES,
    widening="Mxfp4ToFp8",
    ordinary_codes=0x6C68,
)
MXFP4_BY_TOKENS = replace(
    MXFP4, name="mxfp4-row", scaling=Scaling.UNPROMOTED, token_blocks=(PER_ROW, PER_TENSOR)
)
"""The same weights, where tokens have one scale each."""
INT4_FP8 = replace(MXFP4, name="int4-fp8", value_type=INT4, widening="")
"""INT4 with FP8 tokens, which has no kernels and so is not in `FORMATS`. A launch widens the
tokens for INT4's 16-bit kernels, since those need no promotion and are as fast."""
ROWS_FOR_TOKEN_SCALES, PAIRS_FOR_TOKEN_SCALES = 24, 4096
"""From so many pairs for each expert, and so many in all, `moe` gives MXFP4's float tokens one
scale each. That saves the promotions, which by then cost more than the launches that quantise."""


def _with_floats(
    name: str, values: NumberType, unit_bytes: int, codes: int, tokens: NumberType
) -> Format:
    return replace(
        MXFP4_BY_TOKENS,
        name=f"{name}-{tokens.name}",
        value_type=values,
        token_type=tokens,
        unit_bytes=unit_bytes,
        widening=f"{name.title()}ToFloats",
        least_group=16 if name == "nvfp4" else NARROW_BLOCK,
        ordinary_codes=codes,
    )


FLOAT_TOKEN_FORMATS = {
    (name, tokens): _with_floats(name, values, unit_bytes, codes, tokens)
    for name, values, unit_bytes, codes in (
        ("mxfp4", E2M1, UNIT_BYTES, 0xFEFD),
        ("nvfp4", E2M1, LONG_UNIT_BYTES, 0xB5AB),
        ("int4", INT4, LONG_UNIT_BYTES, 0x4EA5),
    )
    for tokens in (BF16, FP16)
}
"""By the checkpoint's format and the tokens' type. The same prepared weights serve both types."""
FORMATS = {
    each.name: each
    for each in (
        BLOCKWISE,
        ROWWISE,
        Format("32x32", Scaling.NARROW, (_NARROW_SQUARE,), (_NARROW_ROW,), (FP32, E8M0)),
        Format("1x32", Scaling.NARROW, (_NARROW_ROW,), (_NARROW_ROW,), (E8M0, FP32)),
        MXFP4,
        MXFP8,
        MXFP4_BY_TOKENS,
        *FLOAT_TOKEN_FORMATS.values(),
    )
}
"""The formats that tables, configs and layers can name."""
WGRAD = Format("1x128", Scaling.TOKENS, (TOKEN_BLOCK,), (TOKEN_BLOCK,))
"""The operands of a weight gradient, whose kernels no table picks."""
FORMAT_NAMED = FORMATS | {WGRAD.name: WGRAD}
DEFAULT = BLOCKWISE.name
"""The recipe that tables, configs' names and tuning results leave unsaid."""

PLAIN_FORMATS = tuple(each for each in FORMATS.values() if not each.is_prepared)
"""The formats that a `(data, scale)` pair can have. The scales' shape tells these apart."""
FORMAT_OF_BLOCK = {block: each for each in PLAIN_FORMATS for block in each.weight_blocks}
WEIGHT_BLOCKS = tuple(FORMAT_OF_BLOCK)
TOKEN_BLOCKS = tuple(dict.fromkeys(each.token_block for each in PLAIN_FORMATS))
BLOCKS = (TOKEN_BLOCK, *WEIGHT_BLOCKS)


def checked_block(block: object, allowed: tuple[Block, ...]) -> Block:
    if not isinstance(block, (tuple, list)) or tuple(block) not in allowed:
        raise InputValueError(f"block is {block!r}, but must be {any_of(allowed)}")
    return allowed[allowed.index(tuple(block))]


def any_of(blocks: Iterable[Block]) -> str:
    return " or ".join(map(str, blocks))


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """The shape of a tensor's scales. Dimensions ahead of the last two count separate matrices."""
    rows = [ceil_div(size, block[0]) if block[0] else 1 for size in shape[-2:-1]]
    return (*shape[:-2], *rows, ceil_div(shape[-1], block[1]) if block[1] else 1)


def fits(shape: Sequence[int], scales: Sequence[int], block: Block) -> bool:
    """Whether `scales` is the shape that `block` gives. A single scale may have any rank."""
    is_single = block == PER_TENSOR and math.prod(scales) == 1
    return is_single or tuple(scales) == scale_shape(shape, block)


def block_of(shape: Sequence[int], scales: Sequence[int], blocks: Iterable[Block]) -> Block | None:
    """The first block that fits. Where a small tensor fits several, they all mean the same."""
    for block in blocks:
        if fits(shape, scales, block):
            return block
    return None


class Activation(NamedTuple):
    """With a gate, `soft(g) * sigmoid(g * (linear + cubic * g**2)) * (soft(u) + up_offset)`, where
    `soft(x)` is `cap * tanh(x / cap)`. With none, `max(u, 0)**2`."""

    linear: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    gate_cap: float = math.inf
    up_cap: float = math.inf
    has_gate: bool = True
    usual_limit: float = math.inf
    """The limit of a call that names none."""


_GELU = math.sqrt(8 / math.pi)
ACTIVATIONS = {
    "silu": Activation(),
    "gelu_tanh": Activation(_GELU, 0.044715 * _GELU),
    "swiglu_oai": Activation(1.702, up_offset=1.0, usual_limit=7.0),
    "situ": Activation(gate_cap=4.0, up_cap=25.0),
    "relu2": Activation(has_gate=False),
}
PLAIN_ACTIVATIONS = ("silu", "gelu_tanh")
"""The activations that are a function of the gate times `up`. Only these have a backward pass."""


class Gate(NamedTuple):
    """The activation of `min(gate, limit)` and `clamp(up, -limit, limit)`."""

    activation: str = "silu"
    limit: float = math.inf

    @property
    def terms(self) -> Activation:
        return ACTIVATIONS[self.activation]

    @property
    def has_gate(self) -> bool:
        """If not, the first GEMM has only the up projection's rows, and there is no limit."""
        return self.terms.has_gate

    @property
    def projections(self) -> int:
        """The first GEMM's columns for each gated value."""
        return 2 if self.has_gate else 1


SILU = Gate()
