"""A router's launches: with the product, or from logits."""

from __future__ import annotations

import secrets
from typing import NamedTuple

from dg_aot.cuda.driver import Device
from dg_aot.kernel.launch import KernelLaunch, shared_launch
from dg_aot.kernel.operands import FloatType
from dg_aot.ops.route import spec
from dg_aot.sizes import ceil_div

_MOST_TOKENS_IN_TEAMS = 256  # about one wave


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


class RouteLaunch(KernelLaunch[RouteLayout]):
    def __init__(self, device: Device, size: spec.Size, multiplies: bool, for_many: bool) -> None:
        threads = 32 * spec.LOGIT_WARPS if for_many else spec.THREADS
        super().__init__(spec.ROUTE_SPEC, size.symbol(for_many), device, threads=threads)
        self._size, self._multiplies = size, multiplies
        p, self._cta_tokens = self._params, spec.LOGIT_WARPS if for_many else size.teams
        self._warps, self._rows = (
            threads // 32,
            (p.x, p.weight, p.bias, p.choice_bias, p.shared_gate),
        )
        self._logits = p.logits
        p.tag = secrets.randbits(64) | 1  # see `Packet` in kernels/route/params.cuh

    def start(self, layout: RouteLayout, stream: int, is_constant: bool, *addresses: int) -> None:
        """Takes whether the weight is constant, and the addresses of the operands, the results
        and the scratch memory. That holds packets, or the logits of an earlier launch, or is 0."""
        p, (x, weight, bias, choice_bias, gate) = self._params, self._rows
        with self._lock:
            if layout is not self._layout:
                self._switch_to(layout)
            x.data, weight.data, bias.data, choice_bias.data, gate.data = addresses[:5]
            p.index, p.weights, p.packets = addresses[5:]
            self._logits.data = addresses[-1] or addresses[0]
            p.weight_is_constant = is_constant
            self._launch.start(stream)

    def _describe(self, layout: RouteLayout) -> None:
        p, rule = self._params, layout.rule
        p.tokens, p.experts, p.k = layout[:3]
        p.x.stride, p.weight.stride = layout.strides
        for rows, float_type in zip(self._rows, layout.types, strict=True):
            rows.type = float_type
        p.logits.stride = layout.experts if layout.k else p.x.stride
        p.logits.type = FloatType.FP32 if layout.k else p.x.type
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
        p.columns = rule.columns
        p.first_shared_cta = p.product_ctas + ceil_div(layout.tokens, self._cta_tokens)
        shared_ctas = ceil_div(layout.tokens, self._warps) if rule.shared_experts else 0
        self._launch.set_grid(p.first_shared_cta + shared_ctas)


def route_launch(device: Device, layout: RouteLayout, multiplies: bool) -> RouteLaunch:
    """A warp alone is slow to score many experts. Teams give the same bits."""
    is_few = layout.tokens <= _MOST_TOKENS_IN_TEAMS and layout.size is not spec.SIZES[0]
    return shared_launch(RouteLaunch, device, layout.size, multiplies, not (multiplies or is_few))
