"""Operands, a reference that shares no code with the product, and subprocesses."""

import math
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import torch

import dg_aot

TESTS = Path(__file__).parent.parent
PROJECT = TESTS.parent
FP8 = torch.float8_e4m3fn
SQUARE = (128, 128)


def operand(*shape, block=(1, 128)):
    """Its scales differ widely, so that reading a wrong one shows."""
    data, scale = dg_aot.quantize(torch.randn(shape), block)
    scale *= 0.25 + 3 * torch.rand(scale.shape)
    return dg_aot.Quantized(data, scale)


def weight(*shape):
    return operand(*shape, block=SQUARE)


def columns(rows, tokens):
    data, scale = dg_aot.quantize_both(torch.randn(tokens, rows))[1]
    return dg_aot.Quantized(data, scale.mul_(0.25 + 3 * torch.rand(scale.shape)))


def widened(q):
    data, scale = q
    data = getattr(data, "codes", data)  # of a layer's weight
    if scale.itemsize == 1:  # a GPU's `pow` is not exact
        scale = (scale.view(torch.uint8).long() + 1023 - 127 << 52).view(torch.float64)
    for dim in (-1, -2)[: scale.dim()]:
        size, count = data.shape[dim], scale.shape[dim]
        if count not in (1, size):
            side = 128 if count == -(-size // 128) else 32
            scale = scale.repeat_interleave(side, dim).narrow(dim, 0, size)
    return data.double() * scale.double()


def product(a, b):
    return widened(a) @ widened(b).mT


def part(q, index):
    return dg_aot.Quantized(q[0][index], q[1][index])


def error(result, expected):
    return float((result.double() - expected).norm() / expected.double().norm())


def assert_close(result, expected):
    """Few values do not average their rounding, so they get one whole BF16 rounding."""
    assert result.shape == expected.shape
    if expected.numel():
        assert error(result, expected) <= (2e-3 if expected.numel() >= 1000 else 2**-8)


def same_bits(x, y):
    as_bytes = [t.flatten().clone(memory_format=torch.contiguous_format) for t in (x, y)]
    return x.shape == y.shape and torch.equal(*(t.view(torch.uint8) for t in as_bytes))


class Guarded:
    """An output full of NaN, inside guard bands."""

    def __init__(self, shape, dtype=torch.bfloat16, gap=8, offset=0):
        *groups, rows, cols = shape
        self._whole = torch.full((*groups, rows + 64, offset + cols + gap), math.nan, dtype=dtype)
        self._inside = (..., slice(32, 32 + rows), slice(offset, offset + cols))
        self.out = self._whole[self._inside]

    def is_intact(self):
        outside = self._whole.clone()
        outside[self._inside] = math.nan
        return bool(outside.isnan().all())


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def assert_passes_opcheck(operator, arguments, options=None):
    # opcheck looks for mutated inputs with allclose, which torch lacks for FP8.
    allclose = torch.allclose
    with patch("torch.allclose", lambda x, y, **rest: allclose(x.double(), y.double(), **rest)):
        assert set(torch.library.opcheck(operator, arguments, options).values()) == {"SUCCESS"}


def poison(q, rows):
    q[0].view(torch.uint8)[rows] = 0x7F
    q[1][rows] = math.nan


def run(*command, check=True, cwd=None, timeout=600, **variables):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in variables.items()},
        cwd=cwd or TESTS,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(code, **options):
    return run(sys.executable, "-c", code, **options)


def script(name, *arguments, **options):
    """Runs a module of this package as a program."""
    return run(sys.executable, "-m", f"support.{name}", *arguments, **options)


def cli(*arguments, **options):
    done = run(sys.executable, "-m", "dg_aot", *arguments, **options)
    assert "Traceback" not in done.stderr
    return done
