"""A mixture of experts at a few tokens, in two launches that do their own routing."""

from __future__ import annotations

from collections.abc import Sequence

from dg_aot.cuda.driver import Device
from dg_aot.formats import SCALE_BLOCK, UNIT_K, Packing
from dg_aot.kernel.operands import Strides
from dg_aot.matmul.gated_launch import GatedLaunch, gated_scales
from dg_aot.matmul.launch import AddressSlot, GemmLaunch, TokenPointer
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.schedule import Schedule
from dg_aot.matmul.sm90.config import Config
from dg_aot.ops.moe.layout import MoeLayout, Stack
from dg_aot.ops.moe.spec import DOWN_CONFIGS, UP_CONFIGS, down_spec, most_tokens, up_spec
from dg_aot.sizes import ceil_div, round_up

_MOST_CHOSEN = 256  # as in kernels/moe/chosen.cuh
_MOST_SCRATCH_BYTES = 256 << 20
_MOST_CHAINED_K = 16384  # beside float tokens, for which promoting each block is an extra cost
_PREFETCH_BYTES = 6 << 20  # of the down projections


def has_few_tokens(layout: MoeLayout) -> bool:
    """Whether the two launches can serve it, where x is aligned to 16 bytes."""
    routing, x = layout.routing, layout.x
    up, down = layout.formats
    own_pairs = routing.pairs * routing.experts // routing.choosable
    is_long = down.has_float_tokens and own_pairs * layout.inner > _MOST_CHAINED_K
    return (
        up in UP_CONFIGS
        and down in DOWN_CONFIGS
        and routing.tokens <= (2 if is_long else most_tokens(up, down))
        and min(routing.pairs, routing.experts) <= _MOST_CHOSEN
        and down.token_bytes(routing.experts * routing.tokens * layout.inner) <= _MOST_SCRATCH_BYTES
        and layout.x_type is not None
        and layout.x_type.size_bytes == 2
        and x.col == 1
        and x.row % 8 == 0
    )


def pick_configs(layout: MoeLayout, sms: int) -> tuple[Config, Config]:
    routing = layout.routing
    chosen = routing.experts * (1 - max(1 - routing.top_k / routing.choosable, 0) ** routing.tokens)
    tiles = max(chosen, 1) * ceil_div(layout.inner, SCALE_BLOCK)
    ups, downs = UP_CONFIGS[layout.formats[0]], DOWN_CONFIGS[layout.formats[1]]
    blocks = ceil_div(layout.hidden, SCALE_BLOCK)
    if ups[0].is_packed:
        most = _split_for_widening(tiles, blocks, sms)
        most = max(most, 2) if routing.may_be_a_share else most
    else:
        # Splitting K in two evens out the last wave. Four pay only where most SMs would idle.
        most = 4 if 4 * tiles < 0.7 * sms else 2
    most = min(most, blocks, sms)
    up = [config for config in ups if config.split_k <= most][-1]
    tiles = ceil_div(layout.hidden, downs[0].tile_n)
    fitting = [config for config in downs if config.split_k <= sms]
    if downs[0].is_packed:
        # Widening needs many warps, but the clusters must all find room, two CTAs to an SM.
        return up, [fitting[0], *(c for c in fitting if c.split_k * tiles <= 1.75 * sms)][-1]
    return up, next((c for c in fitting if c.split_k * tiles >= 0.9 * sms), fitting[-1])


def _split_for_widening(tiles: float, blocks: int, sms: int) -> int:
    """The split of K with the shortest waves. A tile takes its blocks' time and a few more, since
    widening, not DRAM, is the bottleneck of an SM."""
    extra_blocks = {1: 2, 2: 5, 4: 9}
    return min(
        extra_blocks,
        key=lambda split: -(-tiles * split // sms) * (blocks / split + extra_blocks[split]),
    )


class _UpLaunch(GatedLaunch):
    spec_of = staticmethod(up_spec)

    def prepare(self, moe: MoeLayout) -> None:
        params, routing, down = self._params, moe.routing, moe.down[0]
        self._choices, self._down = params.choices, params.down
        self._choices.describe(routing)
        self._tokens = TokenPointer(tokens := params.tokens, moe.hidden)
        tokens.row_bytes, tokens.type = 2 * moe.x.row, moe.x_type
        tokens.pow2_scales = moe.pow2_scales
        tiles = min(routing.pairs, routing.experts) * ceil_div(2 * moe.inner, self.config.tile_n)
        self._clusters = min(tiles, self._max_clusters)
        self._down.group_bytes = down.group
        is_plain = moe.formats[1].packing is Packing.PLAIN
        last_row = (moe.hidden - 1) * down.row + moe.inner
        span = last_row if is_plain else ceil_div(moe.inner, UNIT_K) * down.row
        self._down.bytes = min(span, _PREFETCH_BYTES)
        self._down_bias = params.down_bias
        self._down_bias.cols, self._down_bias.type = moe.hidden, moe.bias_types[1] or 0
        self._down.bytes_per_cta = _PREFETCH_BYTES // (self._clusters * self.config.cluster_size)

    def start_up(
        self, index: int, weights: int, down: Stack, sums: int, *arguments: object
    ) -> None:
        with self._lock:
            self._choices.index, self._choices.weights, self._down.data = index, weights, down[0]
            self._down_bias.data, self._down_bias.sums = down[2], sums
            self.start_gated(*arguments)  # type: ignore[arg-type]

    def _schedule(self, problem: Problem) -> Schedule:
        return Schedule(self._clusters)

    def _patch_tokens(self, layout: GemmLayout) -> Sequence[AddressSlot]:
        if self.config.format.has_float_tokens:
            return super()._patch_tokens(layout)
        return [self._tokens]


class _DownLaunch(GemmLaunch):
    spec_of = staticmethod(down_spec)

    def prepare(self, moe: MoeLayout) -> None:
        self._choices = self._params.choices
        self._choices.describe(moe.routing)

    def start_down(self, index: int, sums: int, *arguments: object) -> None:
        with self._lock:
            self._choices.index, self._params.bias_sums = index, sums
            self.start(*arguments)  # type: ignore[arg-type]

    def _schedule(self, problem: Problem) -> Schedule:
        return Schedule(min(ceil_div(problem.n, self.config.tile_n), self._max_clusters))


class FewTokens:
    """The two launches for one layout. Between them lies a batched operand, with a group for each
    expert."""

    def __init__(
        self, layout: MoeLayout, device: Device, sms: int, configs: tuple[Config, Config]
    ) -> None:
        tokens, _, experts, *_ = layout.routing
        hidden, inner, self._layout = layout.hidden, layout.inner, layout
        values = Strides(tokens * inner, inner, 1)
        # Beside floats, the scales are the router's weights.
        scales = gated_scales(layout.formats[0], tokens, 2 * inner)
        self._scales_at = round_up(layout.formats[1].token_bytes(experts * values.group), 128)
        self._sums_at = round_up(self._scales_at + 4 * experts * scales.group, 128)
        self.scratch_bytes = self._sums_at + 4 * tokens * hidden * (
            layout.bias_types[1] is not None
        )
        out = layout.out._replace(group=0)  # it has only the first group
        self._up_layout = layout.gemm(0, "batched", tokens, layout.x, scales, values)
        down = layout.gemm(1, "batched", tokens, values, scales, out)
        self._down_layout = down._replace(out_type=layout.out_type)
        self._up = _UpLaunch(configs[0], device, self._up_layout, sms)
        # Two of these CTAs fit on an SM, so all are resident at once even past the SM count.
        places = sms * configs[1].ctas_per_sm if sms == device.sms else sms
        self._down = _DownLaunch(configs[1], device, self._down_layout, places)
        self._up.prepare(layout)
        self._down.prepare(layout)

    def start(
        self,
        stream: int,
        scratch: int,
        x: int,
        gate_up: Stack,
        down: Stack,
        index: int,
        weights: int,
        out: int,
    ) -> None:
        layout, between = self._layout, (scratch, scratch + self._scales_at)
        how = self._up_layout, layout.gate, layout.pow2_scales, stream
        sums = scratch + self._sums_at if down[2] else 0
        self._up.start_up(
            index, weights, down, sums, *how, x, 0, *gate_up[:2], *between, 0, 0, gate_up[2]
        )
        self._down.start_down(index, sums, self._down_layout, stream, *between, *down[:2], out)
