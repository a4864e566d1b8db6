"""A router's launches: the one that chooses, and for many tokens a product ahead of it."""

from __future__ import annotations

import math
import secrets
from typing import NamedTuple

from dg_aot.cuda.driver import Device
from dg_aot.cuda.launch import Dependent
from dg_aot.cuda.tensor_map import TensorMap, axes_of
from dg_aot.kernel.launch import KernelLaunch, shared_launch
from dg_aot.kernel.operands import FloatType
from dg_aot.ops.route import spec
from dg_aot.sizes import ceil_div, round_up

_MOST_TOKENS_IN_TEAMS = 256  # about one wave
_MOST_SPLITS, _LEAST_SPLIT_BLOCKS = 8, 4  # each split's sums are written and read again
_SECTOR_SUMS = 8


class Rule(NamedTuple):
    """How a router gets from logits to experts and their weights."""

    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    shared_experts: int

    @property
    def columns(self) -> int:
        return self.top_k + self.shared_experts

    @property
    def competing_groups(self) -> int:
        """Groups that all take part are as good as one."""
        return self.groups if self.top_groups < self.groups else 1

    @property
    def group_lane_shift(self) -> int:
        return (32 // self.competing_groups).bit_length() - 1

    def places_for(self, experts: int) -> int:
        """Each group has the places of a power of two of a warp's lanes."""
        return experts // self.competing_groups * (32 >> self.group_lane_shift)


class RouteLayout(NamedTuple):
    tokens: int
    experts: int
    k: int
    """0 if the logits are given."""
    rule: Rule
    strides: tuple[int, int]
    """From row to row, of x and of the router's weights."""
    types: tuple[FloatType, ...]
    """Those of x, the router's weights, the two biases and the shared experts' gate."""
    logit_type: FloatType

    @property
    def size(self) -> spec.Size:
        needed = self.rule.places_for(self.experts)
        return next(size for size in spec.SIZES if size.places >= needed)

    @property
    def scratch_bytes(self) -> int:
        return self.tokens * self.size.splits * self.size.places // 2 * spec.PACKET_BYTES

    @property
    def suits_tma(self) -> bool:
        """Whether `ProductLaunch` takes it: one 16-bit type, and rows that do not overlap."""
        return self.types[0] == self.types[1] != FloatType.FP32 and all(
            axes_of(1, rows, self.k, (0, stride)) is not None
            for rows, stride in zip((self.tokens, self.experts), self.strides, strict=True)
        )

    @property
    def tiles(self) -> tuple[int, int]:
        """Those of `ProductLaunch`, along the tokens and along the experts."""
        return ceil_div(self.tokens, spec.PRODUCT_ROWS), ceil_div(self.experts, spec.PRODUCT_ROWS)

    def sums_shape(self, sms: int) -> tuple[int, int, int]:
        """What `ProductLaunch` writes: `[splits, tokens, experts]`, in rows of whole sectors. K is
        split as far as one wave has room."""
        room, blocks = sms // math.prod(self.tiles), ceil_div(self.k, spec.PRODUCT_BLOCK)
        splits = max(min(room, blocks // _LEAST_SPLIT_BLOCKS, _MOST_SPLITS), 1)
        return splits, self.tokens, round_up(self.experts, _SECTOR_SUMS)


class RouteLaunch(KernelLaunch[RouteLayout]):
    def __init__(self, device: Device, size: spec.Size, multiplies: bool, for_many: bool) -> None:
        threads = 32 * spec.LOGIT_WARPS if for_many else spec.THREADS
        super().__init__(spec.ROUTE_SPEC, size.symbol(for_many), device, threads=threads)
        self._size, self._multiplies, self._sms = size, multiplies, device.sms
        p, self._cta_tokens = self._params, spec.LOGIT_WARPS if for_many else size.teams
        self._warps, self._rows = (
            threads // 32,
            (p.x, p.weight, p.bias, p.choice_bias, p.shared_gate),
        )
        p.tag = secrets.randbits(64) | 1  # see `Packet` in kernels/route/params.cuh

    def start(self, layout: RouteLayout, stream: int, is_constant: bool, *addresses: int) -> None:
        """Takes whether the weight is constant, and the addresses of the operands, the results
        and the scratch memory. That is for packets, or holds `ProductLaunch`'s sums, or is 0."""
        p, (x, weight, bias, choice_bias, gate) = self._params, self._rows
        with self._lock:
            if layout is not self._layout:
                self._switch_to(layout)
            x.data, weight.data, bias.data, choice_bias.data, gate.data = addresses[:5]
            p.padding, p.index, p.weights, p.packets = addresses[5:]
            p.sums = addresses[-1]
            p.weight_is_constant = is_constant
            self._launch.start(stream)

    def _describe(self, layout: RouteLayout) -> None:
        p, rule = self._params, layout.rule
        p.tokens, p.experts, p.k = layout[:3]
        p.x.stride, p.weight.stride = layout.strides
        for rows, float_type in zip(self._rows, layout.types, strict=True):
            rows.type = float_type
        p.logit_type, p.is_product = layout.logit_type, layout.k > 0
        p.top_k, p.renormalizes, p.scale = rule.top_k, rule.renormalize, rule.scale
        p.scoring, p.group_lane_shift = spec.SCORINGS.index(rule.scoring), rule.group_lane_shift
        p.groups, p.top_groups = rule.competing_groups, rule.top_groups
        p.group_size.set(layout.experts // p.groups)
        if self._multiplies:
            splits = self._size.splits
            p.expert_tiles.set(tiles := ceil_div(layout.experts, spec.TILE_EXPERTS))
            # The splits do not depend on the tokens, and so neither do a logit's bits.
            p.split_steps = ceil_div(layout.k, spec.K_STEP * splits)
            p.product_ctas = tiles * splits * ceil_div(layout.tokens, spec.TILE_TOKENS)
        elif layout.k:
            p.sum_splits, _, p.sum_stride = layout.sums_shape(self._sms)
        p.columns = rule.columns
        p.first_shared_cta = p.product_ctas + ceil_div(layout.tokens, self._cta_tokens)
        shared_ctas = ceil_div(layout.tokens, self._warps) if rule.shared_experts else 0
        self._launch.set_grid(p.first_shared_cta + shared_ctas)


class ProductLaunch(KernelLaunch[RouteLayout]):
    def __init__(self, device: Device, k: int) -> None:
        super().__init__(spec.PRODUCT_SPEC, spec.PRODUCT_SYMBOL, device, Dependent.BEHIND_OURS)
        p, self._sms = self._params, device.sms
        self._tokens = TensorMap(device, p.token_map, 2, k, spec.PRODUCT_BLOCK)
        self._experts = TensorMap(device, p.expert_map, 2, k, spec.PRODUCT_BLOCK)

    def start(self, layout: RouteLayout, stream: int, x: int, weight: int, sums: int) -> None:
        with self._lock:
            if layout is not self._layout:
                self._switch_to(layout)
            self._tokens.point_at(x)
            self._experts.point_at(weight)
            self._params.sums = sums
            self._launch.start(stream)

    def _describe(self, layout: RouteLayout) -> None:
        p = self._params
        p.splits, p.tokens, p.sum_stride = layout.sums_shape(self._sms)
        p.blocks, p.type = ceil_div(layout.k, spec.PRODUCT_BLOCK), layout.types[0]
        # The tiles share the rows evenly, so that their boxes are no larger than they must be.
        p.token_tiles, p.expert_tiles = layout.tiles
        p.tile_tokens = ceil_div(layout.tokens, p.token_tiles)
        p.tile_experts = round_up(ceil_div(layout.experts, p.expert_tiles), _SECTOR_SUMS)
        box_experts = min(p.tile_experts, layout.experts)
        self._tokens.set_rows(1, layout.tokens, (0, layout.strides[0]), p.tile_tokens)
        self._experts.set_rows(1, layout.experts, (0, layout.strides[1]), box_experts)
        p.stage_bytes = (p.tile_tokens + box_experts) * spec.LINE_BYTES
        self._launch.set_grid(p.token_tiles * p.expert_tiles * p.splits)


def route_launch(device: Device, layout: RouteLayout, multiplies: bool) -> RouteLaunch:
    """A warp alone is slow to score many experts. Teams give the same bits."""
    is_few = layout.tokens <= _MOST_TOKENS_IN_TEAMS and layout.size is not spec.SIZES[0]
    return shared_launch(RouteLaunch, device, layout.size, multiplies, not (multiplies or is_few))
