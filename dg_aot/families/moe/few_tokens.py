"""A mixture of experts at a few tokens, in two launches that do their own routing."""

from __future__ import annotations

from collections.abc import Sequence

from dg_aot.cuda.driver import Device
from dg_aot.families.gemm.config import Config
from dg_aot.families.gemm.gated_launch import GatedLaunch
from dg_aot.families.gemm.launch import GemmLaunch, Operand, TokenPointer
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.problem import Problem
from dg_aot.families.gemm.schedule import Schedule
from dg_aot.families.moe.params import MoeLayout
from dg_aot.families.moe.spec import DOWN_CONFIGS, UP_CONFIGS, down_spec, up_spec
from dg_aot.families.operands import Strides
from dg_aot.families.recipe import SCALE_BLOCK, token_scales
from dg_aot.sizes import ceil_div, round_up

_MOST_TOKENS = UP_CONFIGS[0].tile_m
_MOST_CHOSEN = 256  # as in kernels/moe/chosen.cuh
_MOST_SCRATCH_BYTES = 256 << 20
_PREFETCH_BYTES = 6 << 20  # of the down projections


def has_few_tokens(layout: MoeLayout) -> bool:
    """Whether the two launches can serve it, where x is aligned to 16 bytes."""
    routing, x = layout.routing, layout.x
    return (
        layout.is_fused
        and routing.tokens <= _MOST_TOKENS
        and min(routing.pairs, routing.experts) <= _MOST_CHOSEN
        and routing.experts * routing.tokens * layout.inner <= _MOST_SCRATCH_BYTES
        and layout.x_type is not None
        and layout.x_type.size_bytes == 2
        and x.col == 1
        and x.row % 8 == 0
    )


def pick_configs(layout: MoeLayout, sms: int) -> tuple[Config, Config]:
    tokens, top_k, experts, *_ = layout.routing
    chosen = experts * (1 - max(1 - top_k / experts, 0) ** tokens)
    tiles = max(chosen, 1) * ceil_div(layout.inner, SCALE_BLOCK)
    # Halves of K even the last wave out. Quarters pay only where most SMs would idle.
    most = min(4 if 4 * tiles < 0.7 * sms else 2, ceil_div(layout.hidden, SCALE_BLOCK), sms)
    up = [config for config in UP_CONFIGS if config.split_k <= most][-1]
    tiles = ceil_div(layout.hidden, DOWN_CONFIGS[0].tile_n)
    fitting = [config for config in DOWN_CONFIGS if config.split_k <= sms]
    return up, next((c for c in fitting if c.split_k * tiles >= 0.9 * sms), fitting[-1])


class _UpLaunch(GatedLaunch):
    spec_of = staticmethod(up_spec)

    def prepare(self, moe: MoeLayout) -> None:
        params, routing, down = self._params, moe.routing, moe.down[0]
        self._choices, self._down = params.choices, params.down
        self._choices.describe(routing)
        self._tokens = TokenPointer(source := params.tokens, moe.hidden)
        source.row_bytes, source.type = 2 * moe.x.row, moe.x_type
        source.pow2_scales = moe.pow2_scales
        tiles = min(routing.pairs, routing.experts) * ceil_div(moe.inner, SCALE_BLOCK)
        self._clusters = min(tiles, self._max_clusters)
        self._down.group_bytes = down.group
        self._down.bytes = min((moe.hidden - 1) * down.row + moe.inner, _PREFETCH_BYTES)
        self._down.bytes_per_cta = _PREFETCH_BYTES // (self._clusters * self.config.cluster_size)

    def start_up(self, index: int, weights: int, down: int, *arguments: object) -> None:
        with self._lock:
            self._choices.index, self._choices.weights, self._down.data = index, weights, down
            self.start_gated(*arguments)  # type: ignore[arg-type]

    def _schedule(self, problem: Problem) -> Schedule:
        return Schedule(self._clusters)

    def _patch_tokens(self, layout: GemmLayout) -> Sequence[Operand]:
        return [self._tokens]


class _DownLaunch(GemmLaunch):
    spec_of = staticmethod(down_spec)

    def prepare(self, moe: MoeLayout) -> None:
        self._choices = self._params.choices
        self._choices.describe(moe.routing)

    def start_down(self, index: int, *arguments: object) -> None:
        with self._lock:
            self._choices.index = index
            self.start(*arguments)  # type: ignore[arg-type]

    def _schedule(self, problem: Problem) -> Schedule:
        return Schedule(min(ceil_div(problem.n, self.config.tile_n), self._max_clusters))


class FewTokens:
    """For one layout. Between the launches lies a batched operand, with a group for each expert."""

    def __init__(
        self, layout: MoeLayout, device: Device, sms: int, configs: tuple[Config, Config]
    ) -> None:
        tokens, _, experts, *_ = layout.routing
        hidden, inner, self._layout = layout.hidden, layout.inner, layout
        values, scales = Strides(tokens * inner, inner, 1), token_scales(tokens, inner)
        self._scales_at = round_up(experts * values.group, 128)
        self.scratch_bytes = self._scales_at + 4 * experts * scales.group
        up, down = (
            Problem("batched", tokens, n, k, experts)
            for n, k in ((2 * inner, hidden), (hidden, inner))
        )
        out = layout.out._replace(group=0)  # it has only the first group
        self._up_layout = GemmLayout(up, layout.x, scales, values, *layout.gate_up, layout.row_type)
        self._down_layout = GemmLayout(down, values, scales, out, *layout.down, layout.out_type)
        self._up = _UpLaunch(configs[0], device, self._up_layout, sms)
        # With more CTAs than SMs, all of them are still there at once.
        places = sms * configs[1].ctas_per_sm if sms == device.sms else sms
        self._down = _DownLaunch(configs[1], device, self._down_layout, places)
        self._up.prepare(layout)
        self._down.prepare(layout)

    def start(
        self,
        stream: int,
        scratch: int,
        x: int,
        gate_up: tuple[int, int],
        down: tuple[int, int],
        index: int,
        weights: int,
        out: int,
    ) -> None:
        layout, between = self._layout, (scratch, scratch + self._scales_at)
        how = self._up_layout, layout.gate, layout.pow2_scales, stream
        self._up.start_up(index, weights, down[0], *how, x, 0, *gate_up, *between)
        self._down.start_down(index, self._down_layout, stream, *between, *down, out)
