"""The cubins of kernels/linear.cu: GEMMs for a few tokens, which they quantise themselves."""

from __future__ import annotations

from functools import cache

from dg_aot.formats import BLOCKWISE
from dg_aot.kernel.operands import aligned
from dg_aot.kernel.spec import Kernels, KernelSpec
from dg_aot.matmul.params import GemmParams, TokenSource
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.space import search_space
from dg_aot.matmul.spec import outline_spec

MOST_TOKENS = 1
"""The most tokens that the GEMM quantises itself. With more, a launch of `quantize` is faster."""

_PREFIX = "linear-"


class LinearParams(GemmParams):
    """Mirrors kernels/linear.cu."""

    _fields_ = aligned(("tokens", TokenSource))


def quantizing_config(config: Config) -> Config | None:
    """The config that replaces `quantize` and this GEMM, with the same grid and the same bits."""
    return _configs().get(_grid(config))


@cache
def linear_spec(config: Config) -> KernelSpec:
    return outline_spec(_PREFIX + config.name, config, "linear", LinearParams)


def config_named(name: str) -> Config:
    return Config.parse(name.removeprefix(_PREFIX))


def _grid(config: Config) -> tuple[object, ...]:
    shape = config.swap, config.tile_n, config.warpgroups, config.split_k, config.ctas_per_sm
    return config.format, *shape


@cache
def _configs() -> dict[tuple[object, ...], Config]:
    """The smallest config for each grid that the GEMMs use at a few tokens."""
    few = (c for c in search_space() if c.swap and c.tile_m <= 16 and not c.is_gated)
    few = (config for config in few if config.format is BLOCKWISE)
    return {_grid(config): config for config in sorted(few, reverse=True)}


KERNELS = Kernels.fixed(lambda: map(linear_spec, sorted(_configs().values())))
