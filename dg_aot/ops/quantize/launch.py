"""A conversion to or from FP8, prepared once for any sizes and addresses."""

from __future__ import annotations

from typing import NamedTuple

from dg_aot.cuda import faults
from dg_aot.cuda.driver import Device
from dg_aot.formats import SILU, TOKEN_BLOCK, WEIGHT_BLOCK, Block, Gate
from dg_aot.kernel.launch import KernelLaunch, launches
from dg_aot.kernel.operands import FloatType, Strides
from dg_aot.matmul.problem import Problem
from dg_aot.ops.quantize.spec import (
    BOTH_WAYS_SYMBOL,
    BY_GROUPS_SYMBOL,
    TRAINING_SPEC,
    TRANSPOSE_SYMBOL,
    Conversion,
    QuantizeParams,
    spec_of,
)
from dg_aot.sizes import ceil_div

# Small inputs use fewer values per thread, since they are bound by latency.
_FEW_VALUES = 2 << 20
_FOR_FEW = {
    Conversion.ROWS: Conversion.FEW_ROWS,
    Conversion.GATED: Conversion.FEW_GATED,
    Conversion.NARROW: Conversion.FEW_NARROW,
    Conversion.GIVEN: Conversion.FEW_GIVEN,
}
_PAST_ALL_COLS = 31
_LONG_ROW = 2048
_ROW_CTAS = 32 * 132  # the most that the largest GPU holds, of those with one warp
# About what DRAM delivers until the next kernel has started. Fewer CTAs would end too late.
_PREFETCH_BYTES, PREFETCH_CTAS, _MOST_ROW_BYTES = 4 << 20, 16, 16 << 10


class Prefetch(NamedTuple):
    """Rows of the next kernel's weights, to bring into L2."""

    stride: int
    rows: int
    row_bytes: int

    @staticmethod
    def of_weights(n: int, k: int, row_stride: int) -> Prefetch:
        """Picks rows evenly from the weights, so that each of the GEMM's CTAs gains its share."""
        row_bytes = min(k, _MOST_ROW_BYTES)
        rows = min(ceil_div(n, 6), _PREFETCH_BYTES // row_bytes)
        return Prefetch(n // rows * row_stride, rows, row_bytes)


class QuantizeLayout(NamedTuple):
    conversion: Conversion
    shape: tuple[int, int, int]
    """The groups, rows and columns of the FP8 values."""
    floats: Strides
    fp8: Strides
    scale: Strides
    float_type: FloatType
    block: Block
    """The scale block. Its rows are never None: one scale for a matrix has a row stride of 0."""
    pow2_scales: bool = False
    gate: Gate = SILU
    scales_are_e8m0: bool = False
    prefetch: Prefetch | None = None
    result_type: FloatType = FloatType.BF16
    """What `Conversion.GATE_ALONE` writes in place of FP8, from an address aligned to 16 bytes."""
    count_bytes: int = 4
    """The size of each group's integer at a launch's `row_count`."""
    likely_rows: int = 0
    """A guess at that integer, or 0 for all rows."""

    @staticmethod
    def of_widening(
        shape: tuple[int, int, int], fp8: Strides, scale: Strides, kind: FloatType
    ) -> QuantizeLayout:
        """From a GEMM's FP8 tokens to 16-bit floats with no gaps. The scales are FP32 for blocks of
        1×128, and wider blocks have a column stride of 0."""
        floats = Strides(shape[1] * shape[2], shape[2], 1)
        return QuantizeLayout(
            Conversion.WIDEN, shape, floats, fp8, scale, kind, TOKEN_BLOCK, likely_rows=1
        )

    @property
    def fastest_conversion(self) -> Conversion:
        """The variant of the conversion that suits this size. All variants give the same bits."""
        (groups, rows, cols), conversion = self.shape, self.conversion
        is_small = groups * rows * cols <= _FEW_VALUES
        return _FOR_FEW.get(conversion, conversion) if is_small else conversion


class QuantizeArguments:
    """Fills in a `QuantizeParams`, wherever it lies among a kernel's arguments."""

    def __init__(self, params: QuantizeParams) -> None:
        self._params = params
        self._floats, self._fp8, self._scale = params.floats, params.fp8, params.scale
        self._strides_aligned = False
        self._rest: tuple[object, ...] | None = None

    def describe(self, layout: QuantizeLayout, conversion: Conversion) -> int:
        """Returns the CTAs that it takes."""
        params, (groups, rows, cols) = self._params, layout.shape
        params.rows = rows
        self._scale.set_strides(layout.scale)
        # Mostly only the rows have changed.
        if (rest := (conversion, cols, layout.floats, layout.fp8, layout[5:])) != self._rest:
            self._rest = None
            self._describe_values(layout, conversion)
            self._rest = rest
        if conversion.cols:
            return groups * ceil_div(rows, conversion.rows) * ceil_div(cols, conversion.cols)
        # A long row is worth a CTA of its own, unless it may well be left alone.
        own_ctas = (layout.likely_rows or rows) * (cols >= _LONG_ROW)
        params.row_step = step = min(rows, max(own_ctas, ceil_div(_ROW_CTAS, groups)))
        params.count_stride = layout.count_bytes // 4
        return groups * step

    def _describe_values(self, layout: QuantizeLayout, conversion: Conversion) -> None:
        (_, _, cols), floats, fp8, _, float_type, block, pow2, gate, e8m0 = layout[1:10]
        params = self._params
        self._floats.set_strides(floats)
        self._fp8.set_strides(fp8)
        params.cols, params.type = cols, float_type
        params.pow2_scales, params.scales_are_e8m0 = pow2, e8m0
        params.row_shift = (block[0] or 1).bit_length() - 1
        params.col_shift = block[1].bit_length() - 1 if block[1] else _PAST_ALL_COLS
        if conversion.is_gated:
            params.gate.set(gate)
            params.result_type = layout.result_type
        steps = cols | floats.group | floats.row | fp8.group | fp8.row
        self._strides_aligned = steps % 8 == 0 and floats.col == fp8.col == 1

    def point_at(self, floats: int, fp8: int, scale: int) -> None:
        self._floats.data, self._fp8.data, self._scale.data = floats, fp8, scale
        self._params.aligned = self._strides_aligned and not (floats & 15 or fp8 & 7)


class QuantizeLaunch(KernelLaunch[QuantizeLayout]):
    """A conversion's launch, which serves any layout and is fastest at rows of `cols` values."""

    def __init__(self, conversion: Conversion, device: Device, cols: int) -> None:
        threads = conversion.threads(cols)
        super().__init__(spec_of(conversion), conversion.symbol, device, threads=threads)
        self._conversion, self._arguments = conversion, QuantizeArguments(self._params)
        self._weights = self._params.weights
        self._addresses: tuple[int, ...] | None = None

    def start(
        self,
        layout: QuantizeLayout,
        stream: int,
        floats: int,
        fp8: int,
        scale: int,
        b: int = 0,
        row_count: int = 0,
        row_scales: int = 0,
    ) -> None:
        """Starts the conversion. `b` is the address of the weights that the layout prefetches.

        `row_count` may be that of an integer for each group, past which whole rows are left alone.
        With `row_scales`, widening leaves one scale for each row there.
        """
        with self._lock:
            if layout is not self._layout and layout != self._layout:
                self._switch_to(layout)
            if (addresses := (floats, fp8, scale, b, row_count, row_scales)) != self._addresses:
                self._addresses = None
                self._arguments.point_at(floats, fp8, scale)
                self._weights.data, self._params.row_count = b, row_count
                self._params.row_scales = row_scales
                self._addresses = addresses
            self._launch.start(stream)

    def _describe(self, layout: QuantizeLayout) -> None:
        self._addresses = None
        ctas, weights = self._arguments.describe(layout, self._conversion), self._weights
        weights.first_cta = ctas if layout.prefetch else 0
        if layout.prefetch:
            weights.stride, weights.rows, weights.row_bytes = layout.prefetch
            ctas += PREFETCH_CTAS
        self._launch.set_grid(ctas)


def quantize_launch(device: Device, layout: QuantizeLayout) -> QuantizeLaunch:
    conversion = layout.fastest_conversion
    # One launch for each width, since a model's few widths would keep patching a shared one.
    key = device, conversion.symbol, layout.shape[2]
    if not (launch := launches.get(key)):
        launch = launches.remember(key, QuantizeLaunch(conversion, device, layout.shape[2]))
    return launch


class BothWaysLayout(NamedTuple):
    straight: QuantizeLayout
    turned: Strides
    turned_scale: Strides
    source_rows: int
    wants_straight: bool
    entries: int = 0
    """The number of entries in `offsets`, or 0 if the rows are not divided into groups."""
    end_bytes: int = 4

    @property
    def as_rows(self) -> Problem:
        """A problem whose row layout reads those ends."""
        _, rows, cols = self.straight.shape
        return Problem("grouped", rows, cols, cols, self.entries)


class BothWaysLaunch(KernelLaunch[BothWaysLayout]):
    """The launch of `quantize_both`, for one layout."""

    def __init__(self, device: Device, layout: BothWaysLayout) -> None:
        symbol = BY_GROUPS_SYMBOL if layout.entries else BOTH_WAYS_SYMBOL
        super().__init__(TRAINING_SPEC, symbol, device)
        self._straight = QuantizeArguments(self._params)
        self._switch_to(layout)
        if layout.entries:
            refusal = layout.as_rows.row_layout.refusal
            self._params.reporter = faults.reporter(device, "quantize_both", refusal)

    def _describe(self, layout: BothWaysLayout) -> None:
        p = self._params
        self._launch.set_grid(self._straight.describe(layout.straight, Conversion.BLOCKS))
        p.turned.set_strides(layout.turned)
        p.turned_scale.set_strides(layout.turned_scale)
        p.source_rows, p.wants_straight = layout.source_rows, layout.wants_straight
        p.is_square = layout.straight.block == WEIGHT_BLOCK
        if layout.entries:
            p.entries, p.end_bytes = layout.entries, layout.end_bytes

    def start(self, stream: int, index: int, ends: int, *addresses: int) -> None:
        """Takes the floats, and then the values and the scales of each result."""
        p = self._params
        with self._lock:
            self._straight.point_at(*addresses[:3])
            p.index, p.ends, p.turned.data, p.turned_scale.data = index, ends, *addresses[3:]
            self._launch.start(stream)


class TransposeLayout(NamedTuple):
    groups: int
    rows: int
    cols: int
    group_stride: int
    row_stride: int


class TransposeLaunch(KernelLaunch[TransposeLayout]):
    """The launch of `transpose`, for one layout."""

    def __init__(self, device: Device, layout: TransposeLayout) -> None:
        super().__init__(TRAINING_SPEC, TRANSPOSE_SYMBOL, device)
        self._switch_to(layout)

    def _describe(self, layout: TransposeLayout) -> None:
        p, block = self._params, Conversion.BLOCKS
        groups, p.rows, p.cols, p.group_stride, p.row_stride = layout
        self._launch.set_grid(groups * ceil_div(p.rows, block.rows) * ceil_div(p.cols, block.cols))

    def start(self, stream: int, data: int, out: int) -> None:
        with self._lock:
            self._params.data, self._params.out = data, out
            self._launch.start(stream)
