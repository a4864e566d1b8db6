"""A GEMM of one layout on one kernel, prepared so that a call only supplies addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import NamedTuple

from dg_aot.compiler.render import GEMM_KERNEL
from dg_aot.errors import DriverError
from dg_aot.plan.config import Config
from dg_aot.plan.launch import LaunchPlan, plan_launch
from dg_aot.plan.problem import Problem
from dg_aot.plan.sizes import SCALE_BLOCK, ceil_div
from dg_aot.runtime.driver import Device
from dg_aot.runtime.geometry import Geometry
from dg_aot.runtime.launch import Dependent, Launch, OwnKernel
from dg_aot.runtime.views import FloatType, Strided, Strides, TensorMap, TensorMapBytes

# `Layout` in kernels/gemm/params.cuh.
_LAYOUTS = {"gemm": 0, "batched": 0, "masked": 1, "grouped": 2, "contiguous": 3}


def _ints(*names: str) -> list[tuple[str, type[ctypes.c_int32]]]:
    return [(name, ctypes.c_int32) for name in names]


class GemmParams(ctypes.Structure):
    """Mirrors kernels/gemm/params.cuh."""

    _fields_ = (
        ("routing", ctypes.c_uint64),
        *_ints("layout", "halved_from", "groups", "m", "n", "k_blocks", "clusters", "band"),
        *_ints("band_inverse", "direct_turns", "short_rows", "prefetch_blocks"),
        ("routing_bytes", ctypes.c_uint8),
        ("weights_are_read_once", ctypes.c_uint8),
        ("a_scale_is_packed", ctypes.c_uint8),
        ("keeps_step", ctypes.c_uint8),
        ("bias", ctypes.c_uint64),
        ("a_scale", Strided),
        ("b_scale", Strided),
        ("out", ctypes.c_uint64),
        ("out_group_bytes", ctypes.c_int64),
        ("out_row_bytes", ctypes.c_int64),
        *_ints("out_type", "bias_type", "accumulate", "out_aligned", "out_is_packed"),
        ("padding", ctypes.c_char * 12),  # to a multiple of the tensor maps' alignment
        ("a_maps", TensorMapBytes * 2),
        ("b_maps", TensorMapBytes * 2),
        ("out_map", TensorMapBytes),
    )


class GemmLayout(NamedTuple):
    """All that a launch must know of its operands, but for their addresses."""

    problem: Problem
    a: Strides
    a_scale: Strides
    b: Strides
    b_scale: Strides
    out: Strides
    out_type: FloatType = FloatType.BF16
    bias_type: FloatType = FloatType.FP32
    accumulate: bool = False
    routing_bytes: int = 4


class GemmKernel(OwnKernel):
    def __init__(self, config: Config, cubin: bytes) -> None:
        super().__init__(cubin, GEMM_KERNEL)
        self.config = config

    def geometry(self, ctas: int) -> Geometry:
        config = self.config
        block, cluster = (config.threads, 1, 1), (config.cluster_size, 1, 1)
        return Geometry((ctas, 1, 1), block, config.smem_bytes, cluster)

    def max_clusters(self, device: Device, sms: int) -> int:
        """The size of a persistent grid that takes at most `sms` SMs."""
        config = self.config
        clusters = sms // config.cluster_size
        if config.cluster_size > 1:
            one_cluster = self.geometry(config.cluster_size)
            clusters = min(clusters, self.function(device).resident_clusters(one_cluster))
        if not clusters:
            raise DriverError(f"{config} does not fit on {sms} SMs of the {device.name}")
        return clusters


def _operand_maps(
    device: Device,
    places: Iterable[ctypes.Array[ctypes.c_uint64]],
    shape: tuple[int, int, int],
    strides: Strides,
    heights: tuple[int, int],
) -> list[TensorMap]:
    return [
        TensorMap(device, place, 1, shape, strides, (rows, SCALE_BLOCK))
        for place, rows in zip(places, heights, strict=True)
        if rows
    ]


class GemmLaunch:
    def __init__(
        self,
        kernel: GemmKernel,
        device: Device,
        layout: GemmLayout,
        sms: int,
        plan: LaunchPlan | None = None,
    ) -> None:
        config, problem = kernel.config, layout.problem
        plan = plan or plan_launch(config, problem, kernel.max_clusters(device, sms))
        # A CTA that starts early would sit on an SM that the caller keeps for other work.
        is_late = sms < device.sms or plan.needs_an_empty_gpu
        dependent = Dependent.NEVER if is_late else Dependent.BEHIND_OURS
        geometry = kernel.geometry(plan.ctas)
        self._launch = Launch(kernel.function(device), GemmParams, geometry, dependent)
        params = self._launch.params
        m, n, k = problem.m, problem.n, problem.k
        groups, row_groups = problem.groups, problem.row_groups

        # The heights of each operand's full box and short box; 0 for one that no tile uses.
        box_m, box_n = config.box_m, config.box_n
        a_heights = box_m * (m >= box_m or problem.op == "grouped"), plan.short_rows % box_m
        b_heights = box_n * (n >= box_n), n % box_n
        self._a_maps = _operand_maps(device, params.a_maps, (row_groups, m, k), layout.a, a_heights)
        self._b_maps = _operand_maps(device, params.b_maps, (groups, n, k), layout.b, b_heights)
        out_box = (config.chunk_cols, 16) if config.swap else (16, config.chunk_cols)
        self._out_map = TensorMap(
            device, params.out_map, 2, (row_groups, m, n), layout.out, out_box
        )

        params.a_scale, params.b_scale = Strided(0, *layout.a_scale), Strided(0, *layout.b_scale)
        self._a_scale, self._b_scale = params.a_scale, params.b_scale
        params.out_group_bytes = layout.out.group * layout.out_type.size_bytes
        params.out_row_bytes = layout.out.row * layout.out_type.size_bytes
        params.layout, params.routing_bytes = _LAYOUTS[problem.op], layout.routing_bytes
        params.groups, params.m, params.n = groups, m, n
        params.k_blocks = ceil_div(k, SCALE_BLOCK)
        params.out_type, params.bias_type = layout.out_type, layout.bias_type
        params.accumulate = layout.accumulate
        params.short_rows = plan.short_rows
        params.band, params.prefetch_blocks = plan.band, plan.prefetch_blocks
        params.clusters = plan.ctas // config.cluster_size
        params.weights_are_read_once = plan.weights_are_read_once
        params.keeps_step = plan.keeps_step
        params.halved_from, params.band_inverse = plan.halved_from, ceil_div(1 << 20, plan.band)
        band_items = 0 if problem.is_routed else plan.band * ceil_div(n, config.span_n)
        params.direct_turns = min(band_items, params.clusters, plan.halved_from)

        self._rows_aligned = (params.out_group_bytes | params.out_row_bytes) % 16 == 0
        self._packs = layout.out_type is not FloatType.FP32 and not layout.accumulate and n % 8 == 0
        group, row, block = layout.a_scale
        self._scales_pack = (row == 1 or m == 1) and (group | block) % 4 == 0
        self._a = self._b = self._out = 0

    def __call__(
        self,
        stream: int,
        a: int,
        a_scale: int,
        b: int,
        b_scale: int,
        out: int,
        bias: int = 0,
        routing: int = 0,
    ) -> None:
        launch = self._launch
        with launch.lock:
            params = launch.params
            if a != self._a:
                for tensor_map in self._a_maps:
                    tensor_map.point_at(a)
                self._a = a
            if b != self._b:
                for tensor_map in self._b_maps:
                    tensor_map.point_at(b)
                self._b = b
            self._a_scale.data = a_scale
            self._b_scale.data = b_scale
            params.a_scale_is_packed = self._scales_pack and not a_scale % 16
            params.bias = bias
            params.routing = routing
            if out != self._out:
                aligned = self._rows_aligned and out % 16 == 0
                packed = aligned and self._packs
                if packed:
                    self._out_map.point_at(out)
                params.out_aligned = aligned
                params.out_is_packed = packed
                params.out = self._out = out
            launch.start(stream)
