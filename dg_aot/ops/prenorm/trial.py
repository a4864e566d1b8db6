"""Runs the product ahead of a hyper-connection's norm against the reference."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.trials import Sample, uneven, wrong_samples
from dg_aot.ops.prenorm.op import prenorm_gemm


def _sums(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    d, squares = b.new_empty(3, len(a), len(b)), b.new_empty(3, len(a))
    prenorm_gemm(a, b, d, squares)
    return d.sum(0), squares.sum(0)


SAMPLES = (
    Sample("prenorm_gemm", _sums, lambda m: (uneven((m, 4128)).bfloat16(), uneven((26, 4128)))),
)


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    return wrong_samples(SAMPLES, device, names, 70)
