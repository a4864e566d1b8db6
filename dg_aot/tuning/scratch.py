"""Made-up operands to time kernels on, so that tuning never touches the caller's.

The memory comes straight from the driver and goes back to it, which leaves torch's allocator and
random state as they were.
"""

from __future__ import annotations

import array
import bisect
import math
import random
import struct
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache
from statistics import NormalDist
from typing import Any

from dg_aot.cuda.driver import Device, check, cuda
from dg_aot.cuda.launch import Dependent
from dg_aot.cuda.timing import new_stream
from dg_aot.errors import DriverError
from dg_aot.formats import (
    E4M3,
    E8M0,
    FP16,
    SCALE_BLOCK,
    SILU,
    UNIT_K,
    UNIT_ROWS,
    Format,
    NumberType,
    Packing,
    scale_shape,
)
from dg_aot.kernel.launch import plain_launch
from dg_aot.kernel.operands import Strides, token_scale_stride, token_scales
from dg_aot.kernel.ordinary import ORDINARY_SPEC, ORDINARY_SYMBOL
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.problem import Problem
from dg_aot.sizes import ceil_div, round_up

MAX_INPUT_BYTES = 480 << 20  # with their scales, under 512 MB
_ROTATION_BYTES = 256 << 20  # of copies of the weights, so that none stays in L2
_ALIGNMENT = 1024
_TOP_K = 8
_SCALE_BITS = 0x3C7B7D7A  # about 0.015, and as E8M0 mostly ordinary too
_PATTERN_VALUES, _PATTERN_UNITS = 1_000_003, 1801  # primes, so that rows differ
_ORDINARY_CTAS = 56  # with 16 bytes a thread: 16 tokens of 7168 in BF16


def _a_bytes(problem: Problem) -> int:
    return round_up(
        problem.format.token_bytes(problem.row_groups * problem.m * problem.k), _ALIGNMENT
    )


def _b_bytes(problem: Problem) -> int:
    return round_up(problem.groups * _b_strides(problem).group, _b_multiple(problem.format))


def _b_multiple(format: Format) -> int:
    """Copies of the weights start at multiples of this, and so where a unit does."""
    return math.lcm(_ALIGNMENT, format.unit_bytes or 1)


def _b_strides(problem: Problem) -> Strides:
    if problem.format.packing is Packing.PLAIN:
        return Strides(problem.n * problem.k, problem.k, 1)
    slab_bytes = ceil_div(problem.n, UNIT_ROWS) * problem.format.unit_bytes
    return Strides(ceil_div(problem.k, UNIT_K) * slab_bytes, slab_bytes, 1)


def _wide_bytes(problem: Problem) -> int:
    return round_up(2 * problem.row_groups * problem.m * problem.n, _ALIGNMENT)


def _gated_bytes(problem: Problem) -> int:
    return round_up(problem.m * problem.n // (2 if problem.format.is_promoted else 1), 16)


def _out_bytes(problem: Problem) -> int:
    """Room for 16-bit results, and behind them for a gated operation's values and scales."""
    scales = 4 * token_scale_stride(problem.m) * ceil_div(problem.n, SCALE_BLOCK)
    return _wide_bytes(problem) + (_gated_bytes(problem) + scales) * problem.row_layout.is_gated


def _scale_bytes(problem: Problem) -> int:
    of_a = token_scales(problem.m, problem.k, problem.format.token_block).group * problem.row_groups
    of_b = math.prod(_b_scales(problem)) * problem.groups
    return max(4 * of_a, problem.format.scale_types[0].bits // 8 * of_b)


def _b_scales(problem: Problem) -> tuple[int, ...]:
    return scale_shape((problem.n, problem.k), problem.format.weight_block)


def _rotation(problem: Problem) -> int:
    """The bytes of weights for which the scales' address moves on by 4, as copies of the weights
    take turns."""
    (rows, cols), scale_bits = problem.format.weight_block, problem.format.scale_types[0].bits
    if rows is None or cols is None:
        return _ALIGNMENT
    return min(problem.format.weight_bytes(rows * cols) * 32 // scale_bits, _ALIGNMENT)


def fits(problem: Problem) -> bool:
    """Whether the problem can be timed within the limit on borrowed memory."""
    largest = max(_a_bytes(problem), _b_bytes(problem))
    return largest <= MAX_INPUT_BYTES and _scale_bytes(problem) <= MAX_INPUT_BYTES // 24


def layout_of(problem: Problem) -> GemmLayout:
    """Dense operands, with the scales laid out as our own kernels write them."""
    m, n, k, (rows, blocks) = problem.m, problem.n, problem.k, _b_scales(problem)
    by_blocks = token_scales(m, k, problem.format.token_block)
    (token_blocks,) = scale_shape((k,), problem.format.token_block)
    width = n // 2 if problem.row_layout.is_gated else n
    return GemmLayout(
        problem,
        a=Strides(m * k, k, 1),
        a_scale=Strides(0, token_blocks, 1) if problem.op == "moe" else by_blocks,
        b=_b_strides(problem),
        b_scale=Strides(rows * blocks, blocks, 1),
        out=Strides(m * width, width, 1),
        e8m0=(False, problem.format.scale_types[0] is E8M0),
    )


class Scratch(ExitStack):
    """Room for any one of `problems`, which share a format. It is freed on exit. The context must
    be current."""

    def __init__(self, device: Device, problems: Iterable[Problem]) -> None:
        super().__init__()
        problems = list(problems)
        wanted = max(_a_bytes(p) + max(_b_bytes(p), _ROTATION_BYTES) for p in problems)
        own = problems[0].format
        self._pool_bytes = round_up(min(wanted, MAX_INPUT_BYTES), _b_multiple(own))
        self._token_bytes = 0  # at the pool's start, where they differ from the weights
        self._turn = 0
        self._ordinary, argument = plain_launch(
            ORDINARY_SPEC, ORDINARY_SYMBOL, device, Dependent.NEVER
        )
        self._ordinary.set_grid(_ORDINARY_CTAS)
        try:
            argument.values = self._allocate(16 * _ORDINARY_CTAS * ORDINARY_SPEC.threads)
            self._stream = new_stream(self)
            self._pool = self._allocate(self._pool_bytes)
            rotated_bytes = 4 * self._pool_bytes // min(map(_rotation, problems))
            scale_bytes = max(map(_scale_bytes, problems)) + rotated_bytes + 4
            self._scales = self._allocate(scale_bytes)
            self._out = self._allocate(max(map(_out_bytes, problems)))
            self._routing = self._allocate(max(4 * (p.m + p.groups) for p in problems))
            words = scale_bytes // 4
            filled = cuda.cuMemsetD32Async(self._scales, _SCALE_BITS, words, self._stream)
            check(filled, "fill scratch memory")
            self._fill_pool(_ordinary_weights(own), self._pool_bytes)
        except DriverError:
            self.close()
            raise

    def _allocate(self, size: int) -> int:
        address = check(cuda.cuMemAlloc(size), f"lend {size >> 20} MB to time kernels on")
        self.callback(cuda.cuMemFree, address)
        return int(address)

    def _upload(self, address: int, data: bytes) -> None:
        check(cuda.cuMemcpyHtoDAsync(address, data, len(data), self._stream), "fill scratch memory")
        check(cuda.cuStreamSynchronize(self._stream), "fill scratch memory")

    def _fill_pool(self, pattern: bytes, size_bytes: int) -> None:
        """Repeats the pattern over so many bytes, from the pool's start."""
        self._upload(self._pool, pattern[:size_bytes])
        done = len(pattern)
        while done < size_bytes:
            size = min(done, size_bytes - done)
            copied = cuda.cuMemcpyDtoDAsync(self._pool + done, self._pool, size, self._stream)
            check(copied, "fill scratch memory")
            done += size

    def route(self, problem: Problem) -> None:
        """Writes realistic tokens and routing for the calls of `problem` that follow."""
        if (own := problem.format).packing is not Packing.PLAIN:
            if _a_bytes(problem) < self._token_bytes:
                self._fill_pool(_ordinary_weights(own), self._token_bytes)
            self._token_bytes = _a_bytes(problem)
            self._fill_pool(_normal_values(own.token_type), self._token_bytes)
        layout = problem.row_layout
        routing = layout.routing_for(layout.typical_rows(problem))
        if problem.op == "moe":  # then each row's token
            tokens = ceil_div(problem.m, _TOP_K)
            routing += random.Random(0).choices(range(tokens), k=problem.m)
        self._upload(self._routing, array.array("i", routing).tobytes())

    def ordinary_chain(self, calls: int) -> Callable[[int], None]:
        """What `chain` runs apart from its GEMMs."""

        def start(stream: int) -> None:
            for _ in range(calls):
                self._ordinary.start(stream)

        return start

    def chain(self, launch: Any, layout: GemmLayout, calls: int) -> Callable[[int], None]:
        """Calls that each follow an ordinary kernel, as in a model, and take the next copy of the
        weights. Inputs are only read, so they may overlap where memory is short."""
        b_bytes = _b_bytes(layout.problem)
        copies = max(1, (self._pool_bytes - _a_bytes(layout.problem)) // b_bytes)
        problem, values = layout.problem, self._out + _wide_bytes(layout.problem)
        tokens = self._routing + 4 * problem.groups
        scales = values + _gated_bytes(problem)
        gated = values, scales, tokens if problem.op == "moe" else self._out, self._routing

        def start(stream: int) -> None:
            for _ in range(calls):
                self._turn += 1
                offset = self._pool_bytes - (self._turn % copies + 1) * b_bytes
                b, b_scale = self._pool + offset, self._scales + offset // _rotation(problem) * 4
                self._ordinary.start(stream)
                inputs = self._pool, self._scales, b, b_scale
                if problem.row_layout.is_gated:
                    launch.start_gated(layout, SILU, False, stream, *inputs, *gated)
                else:
                    launch.start(layout, stream, *inputs, self._out, 0, self._routing)

        return start


@cache
def _ordinary_weights(format: Format) -> bytes:
    if format.packing is Packing.PLAIN:
        return _normal_values(format.value_type)
    draw, codes = random.Random(0), format.ordinary_codes.to_bytes(2, "little")
    value_bytes = UNIT_ROWS * UNIT_K // 2
    scales = codes * ((format.unit_bytes - value_bytes) // 2)
    return b"".join(draw.randbytes(value_bytes) + scales for _ in range(_PATTERN_UNITS))


@cache
def _normal_values(kind: NumberType) -> bytes:
    """Normal data, quantised if it is FP8. Zeros would draw less power and run faster."""
    quantiles = [NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)]
    picks = random.Random(0).randbytes(_PATTERN_VALUES)
    if kind == E4M3:
        sizes = [(c % 8 + 8) * 2.0 ** (c // 8 - 10) if c >= 8 else c / 512 for c in range(127)]
        codes = bytes(bisect.bisect(sizes, 128 * abs(x)) + 128 * (x < 0) for x in quantiles)
        return picks.translate(codes)
    # BF16 is the upper half of FP32.
    halves = b"".join(struct.pack("<e" if kind == FP16 else "<f", x)[-2:] for x in quantiles)
    values = bytearray(2 * len(picks))
    values[::2], values[1::2] = picks.translate(halves[::2]), picks.translate(halves[1::2])
    return bytes(values)
