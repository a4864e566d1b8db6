"""A GEMM of one layout on one kernel, prepared so that a call only supplies addresses."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from dg_aot.compiler.render import GEMM_KERNEL
from dg_aot.errors import DriverError
from dg_aot.plan.config import Config
from dg_aot.plan.launch import LaunchPlan, plan_launch
from dg_aot.plan.problem import Problem
from dg_aot.plan.sizes import SCALE_BLOCK, ceil_div
from dg_aot.runtime.driver import Device
from dg_aot.runtime.geometry import Geometry
from dg_aot.runtime.launch import Launch, OwnKernel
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
        *_ints("band_inverse", "direct_turns", "stage_bytes", "prefetch_blocks", "admit_after"),
        ("routing_bytes", ctypes.c_uint8),
        ("weights_are_read_once", ctypes.c_uint8),
        ("a_scale_is_packed", ctypes.c_uint8),
        ("bias", ctypes.c_uint64),
        ("a_scale", Strided),
        ("b_scale", Strided),
        ("out", ctypes.c_uint64),
        ("out_group_bytes", ctypes.c_int64),
        ("out_row_bytes", ctypes.c_int64),
        *_ints("out_type", "bias_type", "accumulate", "out_aligned", "out_is_packed"),
        ("padding", ctypes.c_char * 12),  # to a multiple of the tensor maps' alignment
        *((name, TensorMapBytes) for name in ("a_map", "b_map", "out_map")),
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
        dependent = sms >= device.sms
        geometry = kernel.geometry(plan.ctas)
        self._launch = Launch(kernel.function(device), GemmParams, geometry, dependent=dependent)
        params = self._launch.params
        m, n, k = problem.m, problem.n, problem.k
        groups, row_groups = problem.groups, problem.row_groups

        # TMA fills rows past the tensor's end slowly, so a short `a` gets a short box.
        slice_rows = config.tile_m // config.cluster_n
        box_rows = min(m, slice_rows) if config.cluster_n == 1 else slice_rows
        a_box = (box_rows, SCALE_BLOCK)
        b_box = (config.box_n, SCALE_BLOCK)
        out_box = (config.chunk_cols, 16) if config.swap else (16, config.chunk_cols)
        self._a_map = TensorMap(device, params.a_map, 1, (row_groups, m, k), layout.a, a_box)
        self._b_map = TensorMap(device, params.b_map, 1, (groups, n, k), layout.b, b_box)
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
        params.stage_bytes = (box_rows * config.cluster_n + config.tile_n) * SCALE_BLOCK
        params.band, params.prefetch_blocks = plan.band, plan.prefetch_blocks
        params.clusters, params.admit_after = plan.ctas // config.cluster_size, plan.admit_after
        params.weights_are_read_once = plan.weights_are_read_once
        params.halved_from, params.band_inverse = plan.halved_from, ceil_div(1 << 20, plan.band)
        band_items = 0 if problem.is_routed else plan.band * ceil_div(n, config.span_n)
        params.direct_turns = min(band_items, params.clusters, plan.halved_from)

        self._rows_aligned = (params.out_group_bytes | params.out_row_bytes) % 16 == 0
        self._packs = layout.out_type is not FloatType.FP32 and not layout.accumulate and n % 8 == 0
        group, row, block = layout.a_scale
        self._scales_pack = (row == 1 or m == 1) and (group | block) % 4 == 0
        self._out = 0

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
            if a != self._a_map.address:
                self._a_map.point_at(a)
            if b != self._b_map.address:
                self._b_map.point_at(b)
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
