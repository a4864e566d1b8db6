"""The public functions about the kernels themselves. They need no torch, and `explain` no GPU."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from dg_aot import settings
from dg_aot.catalog import spec_named
from dg_aot.cuda.driver import current_device
from dg_aot.errors import DriverError, InputTypeError, InputValueError
from dg_aot.formats import (
    BLOCKWISE,
    FORMAT_OF_BLOCK,
    WEIGHT_BLOCKS,
    Block,
    Format,
    checked_block,
)
from dg_aot.gpus import H100, Gpu
from dg_aot.kernel import sm_limit
from dg_aot.kernel.loading import embedded_specs, module_of, require_support
from dg_aot.matmul.problem import K_MULTIPLE, MAX_SIZE, OPS, Problem
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.tables.shapes import RECIPES, as_run, k_multiple, kernels_recipe
from dg_aot.tuning.lookup import known_choice, request_for
from dg_aot.tuning.selection import generic_choice


@dataclass(frozen=True)
class Explanation:
    signature: str
    """The operation, N, K and the bucket of M that the kernel is picked for."""
    config: str
    """The kernel's name, which spells its tile, stages and cluster."""
    source: str
    """`embedded`, `cached`, `tuned` or `generic`; or `miss` if the first call will tune."""
    timed: bool
    """Whether timing chose the config, and not the cost model."""
    gpu: str

    def __str__(self) -> str:
        how = "timed" if self.timed else "estimated"
        source = "to be tuned at first use" if self.source == "miss" else self.source
        return f"{self.signature} on {self.gpu}: {self.config} ({source}, {how})"


def explain(
    m: int,
    n: int,
    k: int,
    *,
    op: str = "gemm",
    block: Block | None = None,
    format: str | None = None,
) -> Explanation:
    """The kernel that would run on the current GPU, or on an H100 if there is none.

    It compiles and writes nothing. For the other operations, `m` is the rows of one group.
    The weights are named by their `block` or by their `format`, and are 128×128 by default.
    """
    if op not in OPS:
        raise InputValueError(f"op is {op!r}, but must be one of {', '.join(OPS)}")
    m, n, k = checked_size("m", m, 0), checked_size("n", n, 1), checked_size("k", k, K_MULTIPLE)
    found = _named_format(block, format)
    if k % (multiple := k_multiple(found)):
        raise InputValueError(f"k is {k}, but must be a multiple of {multiple}")
    if n % (multiple := ROW_LAYOUTS[op].n_multiple):
        raise InputValueError(
            f"n is {n}, but counts gate and up, and so needs a multiple of {multiple}"
        )
    rows = 0 if settings.batch_invariant() else m
    op, recipe = as_run(op, found)
    recipe, gpu = kernels_recipe(op, recipe, rows), current_gpu()
    sms = sm_limit.usable_sms(gpu.sms)
    step = Problem(op, m, n, k, 1, m, recipe).signature
    request = request_for(gpu, step, sms)
    choice = known_choice(request, limited=sms < gpu.sms)
    configs, origin, timed = choice or generic_choice(request)._replace(origin="miss")
    return Explanation(str(request.signature), configs[step].name, origin, timed, gpu.name)


def _named_format(block: object, format: object) -> Format:
    if format is None:
        return BLOCKWISE if block is None else FORMAT_OF_BLOCK[checked_block(block, WEIGHT_BLOCKS)]
    if block is not None:
        raise InputValueError("block and format both name the weights' format; pass only one")
    if not isinstance(format, str) or format not in RECIPES:
        raise InputValueError(f"format is {format!r}, but must be one of {', '.join(RECIPES)}")
    return RECIPES[format]


def current_gpu() -> Gpu:
    try:
        return current_device().gpu
    except DriverError:
        return H100


def checked_size(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f"{name} is {value!r}, but must be an int")
    if not least <= int(value) <= MAX_SIZE:
        raise InputValueError(f"{name} is {value}, but must be from {least} to {MAX_SIZE}")
    return int(value)


def preload() -> None:
    """Loads every embedded kernel onto the current GPU, so that no later call has to."""
    settings.on_miss()  # a bad value fails at start-up
    require_support(device := current_device())
    for spec in embedded_specs(spec_named, device.gpu.arch):
        for symbol in spec.entry_points:
            module_of(spec, device.gpu.arch).function(device, symbol).grant_smem(spec.smem_bytes)


def set_num_sms(n: int | None) -> None:
    """Keeps later GEMMs to `n` SMs of each GPU. None lifts the limit. It compiles nothing."""
    sm_limit.limit = None if n is None else checked_size("n", n, 1)


def get_num_sms() -> int:
    """The SMs that a GEMM may take on the current GPU, or on an H100 if there is none."""
    return sm_limit.usable_sms(current_gpu().sms)
