"""The cubins of kernels/wgrad.cu. The size of the result alone picks one, so nothing tunes."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from functools import cache

from dg_aot.formats import WGRAD
from dg_aot.kernel.operands import aligned, fields
from dg_aot.kernel.spec import Kernels, KernelSpec
from dg_aot.matmul.params import GemmParams
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.cost import Constants
from dg_aot.matmul.spec import outline_spec
from dg_aot.sizes import ceil_div


class WgradParams(GemmParams):
    """Mirrors kernels/wgrad/k_groups.cuh."""

    _fields_ = aligned(
        ("wide_map", ctypes.c_uint64 * 16),
        *fields(ctypes.c_int32, "out_is_wide", "k", "scales_fill_cells", "stagger_cycles"),
    )


def wgrad_config(name: str) -> Config:
    return replace(Config.parse(name), format=WGRAD)


# Each config's time for one value of the result, relative to the first config's.
_COSTS = {
    wgrad_config("m256n128-w2-s4-c1x2"): 1.0,
    wgrad_config("m128n128-w2-s5-c2x1"): 1.09,
    wgrad_config("m128n128-w2-s5-overlap"): 1.14,
    wgrad_config("m64n64-w1-s5-overlap-half"): 1.8,
}
_SHORT_K = 1280
CONFIGS = {config.name: config for config in _COSTS}


def tiles_of(config: Config, problem: Problem) -> int:
    tiles_m = problem.row_layout.most_tiles_m(problem, config.cluster_tile_m)
    return tiles_m * ceil_div(problem.n, config.cluster_tile_n)


def config_for(problem: Problem, sms: int) -> Config:
    """The config with the lowest estimated time. All of them give the same bits."""

    def time_of(config: Config) -> float:
        tiles, clusters = tiles_of(config, problem), sms // config.cluster_size
        waves: float = ceil_div(tiles, clusters)
        if config.last_wave_has_subtiles(tiles, clusters):
            waves -= 1 - Constants().subtile_wave
        values = config.tile_m * config.tile_n
        # With a short K the stores are the bottleneck, and a large tile can stage few of them.
        stalls = values > 128 * 128 and problem.k <= _SHORT_K * problem.groups
        return waves * values * _COSTS[config] * (1.25 if stalls else 1)

    return min((config for config in _COSTS if config.cluster_size <= sms), key=time_of)


@cache
def wgrad_spec(config: Config) -> KernelSpec:
    return outline_spec(config.name, config, "wgrad", WgradParams)


KERNELS = Kernels.fixed(lambda: map(wgrad_spec, CONFIGS.values()))
