"""A GEMM's launch for weight gradients. Its groups share both operands."""

from __future__ import annotations

from dg_aot.cuda import faults
from dg_aot.cuda.driver import Device
from dg_aot.cuda.tensor_map import TensorMap
from dg_aot.families.gemm.config import Config
from dg_aot.families.gemm.launch import GemmLaunch
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.problem import Problem
from dg_aot.families.gemm.row_layouts import ROW_LAYOUTS
from dg_aot.families.gemm.schedule import Schedule
from dg_aot.families.operands import FloatType
from dg_aot.families.wgrad.spec import tiles_of, wgrad_spec

_CHUNK_ROWS, _CHUNK_COLS = 16, 32
_MOST_CYCLES = 32_000  # from the first cluster's start to the last one's


class WgradLaunch(GemmLaunch):
    """It serves one layout. `start` takes the groups' ends along K as its routing."""

    spec_of = staticmethod(wgrad_spec)

    def __init__(self, config: Config, device: Device, layout: GemmLayout, sms: int) -> None:
        super().__init__(config, device, layout, sms)
        _, m, n, self._params.k, *_ = layout.problem
        refusal = ROW_LAYOUTS["grouped"].refusal
        self._params.reporter = faults.reporter(device, "k_grouped_gemm", refusal)
        self._wide_map = TensorMap(device, self._params.wide_map, 4, n, _CHUNK_COLS)
        fills_cells = layout.out_type is FloatType.FP32 and n % 4 == 0
        self._may_be_wide = fills_cells and self._map_out(self._wide_map, layout, _CHUNK_ROWS)
        _, row, block = layout.b_scale
        self._params.scales_fill_cells = row == 1 and not (m % 4 or n % 2 or block % 2)

    def _point_at_out(self, out: int) -> None:
        super()._point_at_out(out)
        self._params.out_is_wide = is_wide = self._may_be_wide and self._params.out_aligned
        if is_wide:
            self._wide_map.point_at(out)

    def _schedule(self, problem: Problem) -> Schedule:
        schedule = super()._schedule(problem)
        self._params.stagger_cycles = self._stagger(problem, schedule.clusters) // schedule.clusters
        return schedule._replace(prefetch_blocks=0) if problem.groups > 1 else schedule

    def _stagger(self, problem: Problem, clusters: int) -> int:
        """Clusters that start out of step do not all send their results at the same time. That
        costs these cycles once, and gains in each later wave."""
        values = self.config.tile_m * self.config.tile_n
        later_waves = (tiles_of(self.config, problem) - 1) // clusters
        tile_cycles = values * (problem.k_blocks // problem.groups + 4) // 16
        return min(later_waves * values * self._out_bytes // 32, tile_cycles, _MOST_CYCLES)
