"""A GEMM on one kernel, prepared once. A call patches in its rows and its addresses."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Protocol

from dg_aot.cuda import faults
from dg_aot.cuda.driver import Device
from dg_aot.cuda.geometry import Geometry
from dg_aot.cuda.launch import Dependent, Launch, StructArgument
from dg_aot.cuda.module import Module
from dg_aot.cuda.tensor_map import TensorMap
from dg_aot.errors import DriverError, InputValueError
from dg_aot.formats import LINE_BYTES, NARROW_BLOCK, UNIT_K, UNIT_ROWS
from dg_aot.kernel.loading import module_of
from dg_aot.kernel.spec import KernelSpec
from dg_aot.matmul.params import GemmLayout, OperandMaps, TokenSource
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.schedule import Planner, Schedule
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.spec import gemm_spec
from dg_aot.sizes import ceil_div

_OVER_HALF_AN_SM_BYTES = 116 << 10  # of shared memory


class AddressSlot(Protocol):
    """A place in the kernel's arguments that holds an operand's address."""

    def point_at(self, address: int) -> None: ...


class GemmLaunch:
    """A GEMM's launch on at most `sms` SMs, for every layout whose `without_rows` equals this
    one's."""

    @staticmethod
    def spec_of(config: Config) -> KernelSpec:
        return gemm_spec(config)

    def __init__(
        self,
        config: Config,
        device: Device,
        layout: GemmLayout,
        sms: int,
        module: Module | None = None,
    ) -> None:
        if not config.suits_depth(layout.problem.k_blocks):
            raise InputValueError(
                f"{config} splits K into more parts than K has blocks of {config.format.tile_k}"
            )
        spec = self.spec_of(config)
        ((symbol, params_type),) = spec.entry_points.items()
        module = module or module_of(spec, device.gpu.arch)
        function, cluster = module.function(device, symbol), (config.cluster_size, 1, 1)
        one_cluster = Geometry(cluster, (config.threads, 1, 1), config.smem_bytes, cluster)
        self._max_clusters = sms // config.cluster_size
        if config.cluster_size > 1:
            self._max_clusters = min(self._max_clusters, function.resident_clusters(one_cluster))
        if not self._max_clusters:
            raise DriverError(f"{config} does not fit on {sms} SMs of the {device.name}")
        self._lone_clusters = 0  # that fit with one CTA on each SM, if two can share one
        if config.ctas_per_sm > 1:
            function.admit(lone := one_cluster._replace(smem_bytes=_OVER_HALF_AN_SM_BYTES))
            is_clustered = config.cluster_size > 1
            self._lone_clusters = function.resident_clusters(lone) if is_clustered else sms
        self._planner = Planner(config, self._max_clusters, layout.may_load_early)
        argument = StructArgument(params_type)
        self._launch = Launch(function, one_cluster, argument)
        self.config, self._leaves_sms_free = config, sms < device.sms

        problem, self._params = layout.problem, argument.value
        params, n, k = self._params, problem.n, problem.k
        self._row_layout, self._row_groups = problem.row_layout, problem.row_groups
        params.layout, params.routing_bytes = problem.row_layout.code, layout.routing_bytes
        params.groups, params.n, params.k_blocks = problem.groups, n, problem.k_blocks
        params.has_first_bound = layout.has_first_bound
        params.clears_unowned = layout.clears_unowned
        if operation := problem.row_layout.reported_as:
            params.reporter = faults.reporter(device, operation, problem.row_layout.refusal)
            params.has_bounds = problem.row_layout.row_multiple == 1
        params.out_type, params.bias_type = layout.out_type, layout.bias_type
        params.accumulate, params.scale_cols = layout.accumulate, ceil_div(k, NARROW_BLOCK)
        params.has_gate, params.a_slice_shift = layout.has_gate, 2 * layout.has_wide_blocks
        params.bias_group_bytes = layout.bias_group * layout.bias_type.size_bytes
        params.a_scale_is_e8m0, params.b_scale_is_e8m0 = layout.e8m0
        self._a_scale, self._b_scale = params.a_scale, params.b_scale
        self._b_scale.set_strides(layout.b_scale)
        group, row, col = layout.b_scale
        self._b_scales_pack = (
            layout.e8m0[1] and col == 1 and not (group | row | params.scale_cols) % 4
        )
        self._out_bytes = layout.out_type.size_bytes
        self._packs = self._out_bytes == 2 and not layout.accumulate and n % 8 == 0
        if config.is_gated:
            self._out_bytes, self._packs = 1 if config.format.is_promoted else 2, False

        self._a_boxes = _boxes(device, params.a_maps, k, config.format.token_bytes(1))
        self._b_maps = self._describe_weights(device, layout)
        chunk = (config.chunk_cols, 16) if config.swap else (16, config.chunk_cols)
        self._out_box_rows = chunk[0]
        self._out_map = TensorMap(device, params.out_map, 2, n, chunk[1])
        self._layout: GemmLayout | None = None
        self._a = self._b = self._out = 0
        self._others: tuple[int, ...] | None = None
        self._scales_pack = False
        self._lock = threading.RLock()  # a subclass patches its own arguments under it too

    def start(
        self,
        layout: GemmLayout,
        stream: int,
        a: int,
        a_scale: int,
        b: int,
        b_scale: int,
        out: int,
        bias: int = 0,
        routing: int = 0,
    ) -> None:
        params = self._params
        with self._lock:
            if layout is not self._layout and layout != self._layout:
                self._patch_rows(layout)
            # Each address is forgotten first, so that an interruption leaves no half-made patch.
            if a != self._a:
                self._a = 0
                for tensor_map in self._a_maps:
                    tensor_map.point_at(a)
                self._a = a
            if b != self._b:
                self._b = 0
                for tensor_map in self._b_maps:
                    tensor_map.point_at(b)
                self._b = b
            if out != self._out:
                self._out = 0
                self._point_at_out(out)
                params.out = self._out = out
            if (others := (a_scale, b_scale, bias, routing)) != self._others:
                self._others = None
                self._a_scale.data, self._b_scale.data, params.bias, params.routing = others
                params.a_scale_is_packed = self._scales_pack and not a_scale % 16
                if self._b_scales_pack:
                    params.b_scale_is_packed = not b_scale % 4
                self._others = others
            self._launch.start(stream)

    def _describe_weights(self, device: Device, layout: GemmLayout) -> Sequence[AddressSlot]:
        config, params, (_, _, n, k, groups, *_) = self.config, self._params, layout.problem
        rows = n if layout.has_gate else n // 2
        if config.is_packed:
            packed = params.packed
            packed.group_bytes, packed.slab_bytes, _ = layout.b
            packed.last_slab = (k - 1) // UNIT_K
            packed.unit_bytes = packed.slab_bytes // ceil_div(rows, UNIT_ROWS)
            return [packed]
        run = n // 2 if config.is_gated else n  # a gate's rows, and again an up projection's
        heights = config.box_n * (run >= config.box_n), run % config.box_n
        boxes = _boxes(device, params.b_maps, k, 1)
        maps, params.b_axes = _used(boxes, groups, rows, layout.b, heights)
        return maps

    def _point_at_out(self, out: int) -> None:
        self._params.out_aligned = aligned = self._rows_aligned and out % 16 == 0
        self._params.out_is_packed = packed = aligned and self._has_out_map
        if packed:
            self._out_map.point_at(out)

    def _patch_rows(self, layout: GemmLayout) -> None:
        self._layout, self._a, self._out, self._others = None, 0, 0, None
        params, problem = self._params, layout.problem
        params.m, self._a_maps = problem.m, self._patch_tokens(layout)
        params.out_group_bytes = group_bytes = layout.out.group * self._out_bytes
        params.out_row_bytes = row_bytes = layout.out.row * self._out_bytes
        self._rows_aligned = (group_bytes | row_bytes) % 16 == 0
        self._has_out_map = self._packs and self._map_out(self._out_map, layout, self._out_box_rows)

        self._follow(self._schedule(problem))
        self._layout = layout

    def _follow(self, schedule: Schedule) -> None:
        params, launch = self._params, self._launch
        params.clusters = clusters = schedule.clusters
        params.band, params.band_inverse = schedule.band, ceil_div(1 << 20, schedule.band)
        params.first_subtile, params.direct_work = schedule.first_subtile, schedule.direct_work
        params.early_blocks = schedule.early_blocks
        params.prefetch_blocks = schedule.prefetch_blocks
        params.weights_are_read_once = schedule.weights_are_read_once
        params.keep_pace, params.routing_is_ready = schedule.keep_pace, schedule.routing_is_ready
        launch.set_grid(clusters * self.config.cluster_size)
        if self._lone_clusters:
            # CTAs that start early would pile up, two at a time, on the SMs that free first.
            launch.pad_when_dependent(_OVER_HALF_AN_SM_BYTES * (clusters <= self._lone_clusters))
        # A CTA that starts early would sit on an SM that the caller keeps for other work.
        is_late = self._leaves_sms_free or schedule.needs_an_empty_gpu
        launch.set_dependent(Dependent.NEVER if is_late else Dependent.BEHIND_OURS)

    def _map_out(self, tensor_map: TensorMap, layout: GemmLayout, box_rows: int) -> bool:
        """False where TMA cannot describe `out`, which then takes the kernel's general way."""
        try:
            axes = tensor_map.set_rows(self._row_groups, layout.problem.m, layout.out, box_rows)
        except InputValueError:
            return False
        self._params.out_axes = axes
        return True

    def _schedule(self, problem: Problem) -> Schedule:
        return self._planner.plan(problem)

    def _patch_tokens(self, layout: GemmLayout) -> Sequence[AddressSlot]:
        params, problem, box_rows = self._params, layout.problem, self.config.box_m
        self._a_scale.set_strides(layout.a_scale)
        (group, row, block), m = layout.a_scale, problem.m
        are_adjacent = (row == 1 or m == 1) and not layout.e8m0[0]
        self._scales_pack = are_adjacent and (group | block) % 4 == 0
        full, short = self._row_layout.box_heights(problem, box_rows)
        params.short_rows, heights = short, (full, short % box_rows)
        maps, params.a_axes = _used(self._a_boxes, self._row_groups, m, layout.a, heights)
        return maps


class TokenPointer:
    """The operand `a` of a kernel that reads it without TMA."""

    def __init__(self, tokens: TokenSource, k: int) -> None:
        self.tokens, tokens.k = tokens, k

    def point_at(self, address: int) -> None:
        self.tokens.data = address


def _boxes(device: Device, maps: OperandMaps, k: int, value_bytes: int) -> list[TensorMap]:
    sizes = value_bytes, k, LINE_BYTES // value_bytes
    return [TensorMap(device, box, *sizes) for box in (maps.full_box, maps.short_box)]


def _used(
    maps: list[TensorMap],
    groups: int,
    rows: int,
    strides: tuple[int, ...],
    heights: tuple[int, int],
) -> tuple[list[TensorMap], int]:
    """Sizes an operand's full and short box, and leaves out one whose height is 0. Also returns
    their axes."""
    used, axes = [], 0
    for tensor_map, height in zip(maps, heights, strict=True):
        if height:
            axes = tensor_map.set_rows(groups, rows, strides, height)
            used.append(tensor_map)
    return used, axes
