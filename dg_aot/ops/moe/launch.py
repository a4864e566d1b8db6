"""The launches ahead of and behind a mixture of experts' GEMMs, for any sizes and addresses."""

from __future__ import annotations

from dg_aot.cuda.driver import Device
from dg_aot.cuda.launch import Dependent
from dg_aot.kernel.launch import KernelLaunch, plain_launch
from dg_aot.ops.moe.layout import MoeLayout, Routing, sorting_ctas
from dg_aot.ops.moe.spec import COUNT_SYMBOL, MOE_SPEC, ROUTE_SYMBOLS, SUM_SYMBOL
from dg_aot.ops.quantize.launch import QuantizeArguments, QuantizeLayout
from dg_aot.ops.quantize.spec import Conversion
from dg_aot.sizes import ceil_div

_MOST_UNCOUNTED_PAIRS = 16384  # with more, a launch that only counts them pays
_SUMMED_COLS = 512  # by one warp, as in kernels/moe/sum.cuh


_RouteLayouts = tuple[Routing, QuantizeLayout | None]


class RouteLaunch(KernelLaunch[_RouteLayouts]):
    """Sorts the pairs by expert and, if it is given a layout for that, quantises the tokens."""

    def __init__(self, conversion: Conversion, device: Device) -> None:
        super().__init__(MOE_SPEC, ROUTE_SYMBOLS[conversion], device, Dependent.BEHIND_OURS)
        params = self._params
        self._count, self._counted = plain_launch(
            MOE_SPEC, COUNT_SYMBOL, device, Dependent.BEHIND_OURS
        )
        self._choices, self._sorting = params.choices, params.sorting
        self._conversion, self._quantize = conversion, QuantizeArguments(params.quantize)

    def start(
        self,
        layouts: _RouteLayouts,
        stream: int,
        index: int,
        sorted_into: tuple[int, int, int, int],
        quantized: tuple[int, int, int],
    ) -> None:
        """Starts the sort. `sorted_into` holds the addresses in `Sorting`, and `quantized` the
        conversion's."""
        sorting = self._sorting
        with self._lock:
            if layouts != self._layout:
                self._switch_to(layouts)
            self._choices.index = index
            sorting.ends, sorting.token_of_row, sorting.row_of_pair, sorting.counts = sorted_into
            if layouts[0].pairs > _MOST_UNCOUNTED_PAIRS:
                self._counted.choices, self._counted.sorting = self._choices, sorting
                self._count.set_grid(sorting.ctas)
                self._count.start(stream)
            else:
                sorting.counts = 0
            self._quantize.point_at(*quantized)
            self._launch.start(stream)

    def _describe(self, layout: _RouteLayouts) -> None:
        (routing, quantizing), sorting = layout, self._sorting
        self._choices.describe(routing)
        sorting.ctas = sorting_ctas(routing.pairs)
        sorting.pairs_per_cta = ceil_div(routing.pairs, sorting.ctas)
        others = self._quantize.describe(quantizing, self._conversion) if quantizing else 0
        self._launch.set_grid(sorting.ctas + others)


class SumLaunch(KernelLaunch[MoeLayout]):
    def __init__(self, device: Device) -> None:
        super().__init__(MOE_SPEC, SUM_SYMBOL, device)
        self._choices = self._params.choices

    def start(
        self, layout: MoeLayout, stream: int, weights: int, row_of_pair: int, rows: int, out: int
    ) -> None:
        params = self._params
        with self._lock:
            if layout != self._layout:
                self._switch_to(layout)
            self._choices.weights, params.row_of_pair, params.rows = weights, row_of_pair, rows
            params.out, params.out_aligned = out, (out | params.out_row_bytes) % 16 == 0
            self._launch.start(stream)

    def _describe(self, layout: MoeLayout) -> None:
        params = self._params
        self._choices.describe(layout.routing)
        params.cols, params.type = layout.hidden, layout.out_type
        params.out_row_bytes = layout.out.row * layout.out_type.size_bytes
        threads = 32 * layout.routing.tokens * ceil_div(layout.hidden, _SUMMED_COLS)
        self._launch.set_grid(ceil_div(threads, MOE_SPEC.threads))
