"""A launch of the norm, for any number of rows and any addresses."""

from __future__ import annotations

from typing import NamedTuple

from dg_aot.cuda.driver import Device
from dg_aot.cuda.launch import is_captured_behind_others
from dg_aot.kernel.launch import KernelLaunch, shared_launch
from dg_aot.kernel.operands import FloatType
from dg_aot.ops.norm.spec import MOST_THREADS, NORM_SPEC, SYMBOLS, VECTOR, Scales
from dg_aot.ops.quantize.launch import PREFETCH_CTAS, Prefetch
from dg_aot.sizes import ceil_div, round_up

_FEW_VALUES, _SLICE_THREADS = 1 << 20, 128
_MOST_SLICED_CTAS = 32  # more would keep the next kernel from too many SMs


class NormLayout(NamedTuple):
    rows: int
    cols: int
    x_stride: int
    residual_stride: int
    scale_strides: tuple[int, int]
    type: FloatType
    weight_type: FloatType
    scales: Scales
    pow2_scales: bool
    eps: float
    weight_offset: float
    prefetch: Prefetch | None


class NormLaunch(KernelLaunch[NormLayout]):
    """The launch for rows of `cols` values, of which each thread holds `held` vectors."""

    def __init__(self, device: Device, cols: int, held: int) -> None:
        threads = round_up(ceil_div(cols, VECTOR * held), 32)
        super().__init__(NORM_SPEC, SYMBOLS[held], device, threads=threads)
        self._most_slices = ceil_div(threads, _SLICE_THREADS) if held == 1 else 1
        self._next, self._ctas = self._params.next, 0

    def start(self, layout: NormLayout, stream: int, *addresses: int) -> None:
        """Takes the addresses in the order of `NormParams`, and then that of the next weights."""
        p = self._params
        # Behind a kernel of ours, the GEMM starts early enough to prefetch for itself.
        prefetches = bool(layout.prefetch and stream and is_captured_behind_others(stream))
        with self._lock:
            if layout is not self._layout:
                self._switch_to(layout)
            p.x, p.residual, p.weight, p.sum, p.floats, p.fp8, p.scale, self._next.data = addresses
            if layout.prefetch:
                self._launch.set_grid(self._ctas + PREFETCH_CTAS * prefetches)
            self._launch.start(stream)

    def _describe(self, layout: NormLayout) -> None:
        p = self._params
        rows, p.cols, p.x_stride, p.residual_stride = layout[:4]
        p.scale_row_stride, p.scale_col_stride = layout.scale_strides
        p.type, p.weight_type, p.scales, p.pow2_scales, p.eps, p.weight_offset = layout[5:-1]
        p.inverse_cols = 1 / layout.cols
        slices = min(self._most_slices, _MOST_SLICED_CTAS // rows)
        p.slice_shift = 0 if layout.scales is Scales.ROWS else max(slices.bit_length() - 1, 0)
        self._ctas = rows << p.slice_shift
        self._next.first_cta = self._ctas if layout.prefetch else 0
        if layout.prefetch:
            self._next.stride, self._next.rows, self._next.row_bytes = layout.prefetch
        self._launch.set_grid(self._ctas)


def norm_launch(device: Device, layout: NormLayout) -> NormLaunch:
    """A few rows are bound by latency, and take a thread for each vector. The bits are the same."""
    is_few = layout.rows * layout.cols <= _FEW_VALUES and layout.cols <= VECTOR * MOST_THREADS
    return shared_launch(NormLaunch, device, layout.cols, 1 if is_few else 2)
