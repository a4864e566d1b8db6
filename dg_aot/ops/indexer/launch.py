"""A launch of the indexer, prepared once for any sizes and addresses."""

from __future__ import annotations

from typing import NamedTuple

from dg_aot.cuda.driver import Device
from dg_aot.cuda.launch import Dependent
from dg_aot.cuda.tensor_map import TensorMap
from dg_aot.kernel.launch import KernelLaunch
from dg_aot.kernel.operands import FloatType
from dg_aot.ops.indexer.spec import MOST_DEPTH, STAGE_KEYS, SYMBOL, IndexerConfig, indexer_spec
from dg_aot.sizes import ceil_div


class IndexLayout(NamedTuple):
    """The strides and element size of a matrix of integers, with a row for each sequence."""

    row_stride: int = 0
    col_stride: int = 0
    bytes: int = 4


class IndexerLayout(NamedTuple):
    """The indexer's sizes, and its strides in elements. Without pages there is one sequence."""

    sequences: int
    queries: int
    """The queries of one sequence."""
    heads: int
    depth: int
    keys: int
    """The number of keys. No range reaches past them."""
    q_strides: tuple[int, int]
    weight_strides: tuple[int, int]
    width: int
    out_stride: int
    out_type: FloatType
    cleans: bool
    pages: int = 0
    page_keys: int = 0
    """The keys in a page, or 0 without pages."""
    key_stride: int = 0
    scale_stride: int = 0
    """This and `key_stride` step from key to key, or with pages from page to page."""
    starts: IndexLayout = IndexLayout()
    ends: IndexLayout = IndexLayout()
    table: IndexLayout = IndexLayout()
    shares_length: bool = False
    """Whether a sequence has one length, which is its last query's."""
    shifts: bool = False
    """Whether a row starts with its range's first key."""


class IndexerLaunch(KernelLaunch[IndexerLayout]):
    def __init__(self, config: IndexerConfig, device: Device, depth: int, sms: int) -> None:
        super().__init__(indexer_spec(config), SYMBOL, device, Dependent.BEHIND_OURS)
        # Several CTAs for each SM would spread over those that a limit keeps free.
        self._launch.set_grid(sms * config.ctas_per_sm if sms == device.sms else sms)
        self._config, params = config, self._params
        self._keys = TensorMap(device, params.key_map, 1, depth, MOST_DEPTH)
        self._indices = params.starts, params.ends, params.table

    def start(self, layout: IndexerLayout, stream: int, *addresses: int) -> None:
        """Takes q, the keys, their scales, the weights, the starts or the table, ends and out."""
        p, (starts, ends, table) = self._params, self._indices
        with self._lock:
            if layout is not self._layout and layout != self._layout:
                self._switch_to(layout)
            p.q, keys, p.scales, p.weights, places, ends.data, p.out = addresses
            (table if layout.page_keys else starts).data = places
            self._keys.point_at(keys)
            self._launch.start(stream)

    def _describe(self, layout: IndexerLayout) -> None:
        p, config = self._params, self._config
        if layout.page_keys:
            strides = layout.key_stride, layout.depth
            self._keys.set_rows(layout.pages, layout.page_keys, strides, layout.page_keys)
        else:
            self._keys.set_rows(1, layout.keys, (0, layout.key_stride), STAGE_KEYS)
        p.q_row_bytes, p.q_head_bytes = layout.q_strides
        p.weight_row_stride, p.weight_head_stride = layout.weight_strides
        layouts = layout.starts, layout.ends, layout.table
        for indices, own in zip(self._indices, layouts, strict=True):
            indices.row_stride, indices.col_stride, indices.bytes = own
        p.scale_stride, p.out_type = layout.scale_stride, layout.out_type
        p.out_row_bytes = layout.out_stride * layout.out_type.size_bytes
        p.sequences, p.queries, p.heads = layout.sequences, layout.queries, layout.heads
        p.groups = ceil_div(layout.queries, config.group_queries)
        p.keys, p.depth, p.width = layout.keys, layout.depth, layout.width
        p.pages, p.page_keys = layout.pages, layout.page_keys
        p.end_step, p.cleans, p.shifts = layout.shares_length, layout.cleans, layout.shifts
