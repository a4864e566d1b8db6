"""The family of kernels/linear.cu: GEMMs for a few tokens that quantise those themselves."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from functools import cache

from dg_aot.families.gemm.config import Config
from dg_aot.families.gemm.params import GemmParams
from dg_aot.families.gemm.space import search_space
from dg_aot.families.gemm.spec import gemm_spec
from dg_aot.families.operands import fields
from dg_aot.families.spec import Family, KernelSpec

LINEAR_SYMBOL = "dg_aot_linear"
MOST_TOKENS = 1
"""With more, a launch of `quantize` is faster."""

_PREFIX = "linear-"


class LinearParams(GemmParams):
    """Mirrors kernels/gemm/load/quantize_tokens.cuh."""

    _fields_ = (
        ("x", ctypes.c_uint64),
        *fields(ctypes.c_int32, "k", "x_type", "pow2_scales"),
        ("_tail", ctypes.c_char * 44),  # to a multiple of the tensor maps' alignment
    )


def quantizing_config(config: Config) -> Config | None:
    """This family's stand-in for a GEMM's config, with the same grid and the same bits."""
    return _configs().get(_grid(config))


def linear_spec(config: Config, *, watchdog: bool = False) -> KernelSpec:
    return replace(
        gemm_spec(config, watchdog=watchdog),
        name=_PREFIX + config.name,
        file_name="linear.cu",
        entry_points={LINEAR_SYMBOL: LinearParams},
    )


def config_named(name: str) -> Config:
    return Config.parse(name.removeprefix(_PREFIX))


def _grid(config: Config) -> tuple[int, ...]:
    return config.swap, config.tile_n, config.warpgroups, config.split_k, config.ctas_per_sm


@cache
def _configs() -> dict[tuple[int, ...], Config]:
    """The smallest for each grid that the GEMMs use at a few tokens."""
    few = (config for config in search_space() if config.swap and config.tile_m <= 16)
    return {_grid(config): config for config in sorted(few, reverse=True)}


@cache
def _specs() -> dict[str, KernelSpec]:
    return {spec.name: spec for spec in map(linear_spec, sorted(_configs().values()))}


def _spec_named(name: str) -> KernelSpec | None:
    return _specs().get(name) if name.startswith(_PREFIX) else None


LINEAR = Family("linear", lambda: _specs().values(), _spec_named)
