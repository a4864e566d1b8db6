"""A launch of the indexer, prepared once for any sizes and addresses."""

from __future__ import annotations

import threading
from typing import NamedTuple

from dg_aot.cuda.driver import Device
from dg_aot.cuda.launch import Dependent
from dg_aot.cuda.tensor_map import TensorMap
from dg_aot.families.indexer.spec import MOST_DEPTH, STAGE_KEYS, SYMBOL, IndexerConfig, indexer_spec
from dg_aot.families.modules import plain_launch
from dg_aot.families.operands import FloatType
from dg_aot.sizes import ceil_div


class IndexLayout(NamedTuple):
    """Of a matrix of integers, with a row for each sequence."""

    row_stride: int = 0
    col_stride: int = 0
    bytes: int = 4


class IndexerLayout(NamedTuple):
    """Strides count elements. Without pages there is one sequence."""

    sequences: int
    queries: int
    """Of one sequence."""
    heads: int
    depth: int
    keys: int
    """No range reaches past them."""
    q_strides: tuple[int, int]
    weight_strides: tuple[int, int]
    width: int
    out_stride: int
    out_type: FloatType
    cleans: bool
    pages: int = 0
    page_keys: int = 0
    """0 without pages."""
    key_stride: int = 0
    scale_stride: int = 0
    """Both are from key to key, or from page to page."""
    starts: IndexLayout = IndexLayout()
    ends: IndexLayout = IndexLayout()
    table: IndexLayout = IndexLayout()
    shares_length: bool = False
    """Whether a sequence has one length, which is its last query's."""
    shifts: bool = False
    """Whether a row starts with its range's first key."""


class IndexerLaunch:
    def __init__(self, config: IndexerConfig, device: Device, depth: int, sms: int) -> None:
        spec = indexer_spec(config)
        self._launch, params = plain_launch(spec, SYMBOL, device, Dependent.BEHIND_OURS)
        # Several CTAs for each SM would spread over those that a limit keeps free.
        self._launch.set_grid(sms * config.ctas_per_sm if sms == device.sms else sms)
        self._config, self._params = config, params
        self._keys = TensorMap(device, params.key_map, 1, depth, MOST_DEPTH)
        self._indices = params.starts, params.ends, params.table
        self._layout: IndexerLayout | None = None
        self._lock = threading.Lock()

    def start(self, layout: IndexerLayout, stream: int, *addresses: int) -> None:
        """Takes q, the keys, their scales, the weights, the starts or the table, ends and out."""
        p, (starts, ends, table) = self._params, self._indices
        with self._lock:
            if layout is not self._layout and layout != self._layout:
                self._layout = None  # until it is whole
                self._describe(layout)
                self._layout = layout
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
        forms = layout.starts, layout.ends, layout.table
        for indices, form in zip(self._indices, forms, strict=True):
            indices.row_stride, indices.col_stride, indices.bytes = form
        p.scale_stride, p.out_type = layout.scale_stride, layout.out_type
        p.out_row_bytes = layout.out_stride * layout.out_type.size_bytes
        p.sequences, p.queries, p.heads = layout.sequences, layout.queries, layout.heads
        p.groups = ceil_div(layout.queries, config.group_queries)
        p.keys, p.depth, p.width = layout.keys, layout.depth, layout.width
        p.pages, p.page_keys = layout.pages, layout.page_keys
        p.end_step, p.cleans, p.shifts = layout.shares_length, layout.cleans, layout.shifts
