"""Each library's call for a GEMM's case, with the scale layout that suits it best."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dg_aot
from benchmarks.operands import DEVICE, exact_product, normal, weight_copies
from benchmarks.suite import Options
from benchmarks.timing import Call
from dg_aot.compat.deep_gemm import get_mn_major_tma_aligned_tensor

MASKED_CAPACITY = 1024
_CHECKED_ROWS = 256  # at each end of a group


class Contender(NamedTuple):
    call: Call
    """Returns its result."""
    error_of: Callable[[Tensor], float] | None
    """None for a limit, which computes something else."""


class Lineup(NamedTuple):
    contenders: dict[str, Contender]
    copies: int


def _rows_of_groups(groups: int, mean: int) -> list[int]:
    draw = random.Random(mean * groups)
    return [int(mean * draw.uniform(0.7, 1.3)) for _ in range(groups)]


def _checker(
    a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor], starts: list[int], counts: list[int]
) -> Callable[[Tensor], float]:
    """The worst group's relative error against FP64."""
    data, scale = (tensor.reshape(-1, tensor.shape[-1]) for tensor in a)
    weights = [tensor.view(len(counts), *tensor.shape[-2:]) for tensor in b]

    def error_of(result: Tensor) -> float:
        errors = []
        for group, (start, count) in enumerate(zip(starts, counts, strict=True)):
            size = min(count, _CHECKED_ROWS)
            for first in {start, start + count - size}:
                rows = slice(first, first + size)
                exact = exact_product(
                    (data[rows], scale[rows]), (weights[0][group], weights[1][group])
                )
                errors.append((result.flatten(0, -2)[rows] - exact).norm() / exact.norm())
        return torch.stack(errors).max().item()

    return error_of


def _deep_gemms(
    deep_gemm: Any, call: Call, out: Tensor, error_of: Callable[[Tensor], float]
) -> dict[str, Contender]:
    def with_pdl(enabled: bool) -> Contender:
        def run(place: int) -> Tensor:
            deep_gemm.set_pdl(enabled)
            call(place)
            return out

        return Contender(run, error_of)

    return {"DeepGEMM": with_pdl(False), "DeepGEMM PDL": with_pdl(True)} if deep_gemm else {}


def dense(options: Options, m: int, n: int, k: int) -> Lineup:
    deep_gemm = options.peer("deep_gemm")
    a, weights = dg_aot.quantize(normal(m, k)), weight_copies(n, k)
    row_major = (a.data, a.scale.contiguous())
    aligned = (a.data, get_mn_major_tma_aligned_tensor(a.scale))
    out, peer_out = normal(m, n), normal(m, n)
    error_of = _checker(a, weights[0], [0], [m])
    one = torch.ones((), device=DEVICE)
    padded_scale = torch.nn.functional.pad(weights[0].scale, (0, -(k // 128) % 4)).T

    def b(place: int) -> dg_aot.Quantized:
        return weights[place % len(weights)]

    def peer(place: int) -> None:
        deep_gemm.fp8_gemm_nt(aligned, tuple(b(place)), peer_out, compiled_dims="nk")

    def cublaslt(place: int) -> Tensor:
        functional: Any = torch.nn.functional
        rows, squares = (
            functional.ScalingType.BlockWise1x128,
            functional.ScalingType.BlockWise128x128,
        )
        return functional.scaled_mm(  # type: ignore[no-any-return]
            a.data, b(place).data.T, a.scale, rows, padded_scale, squares, output_dtype=out.dtype
        )

    def unscaled(place: int) -> Tensor:
        weight = b(place).data.T
        return torch._scaled_mm(a.data, weight, one, one, out_dtype=out.dtype, use_fast_accum=True)

    contenders = {
        "dg_aot": Contender(lambda place: dg_aot.gemm(a, b(place), out=out), error_of),
        "dg_aot row-major": Contender(
            lambda place: dg_aot.gemm(row_major, b(place), out=out), error_of
        ),
        **_deep_gemms(deep_gemm, peer, peer_out, error_of),
    }
    if options.peers:
        contenders["unscaled"] = Contender(unscaled, None)
    if options.peers and m % 4 == 0:
        contenders["cuBLASLt"] = Contender(cublaslt, error_of)
    return Lineup(contenders, len(weights))


def contiguous(options: Options, groups: int, mean_m: int, n: int, k: int) -> Lineup:
    deep_gemm = options.peer("deep_gemm")
    counts, weights = _rows_of_groups(groups, mean_m), weight_copies(groups, n, k)
    *starts, m = itertools.accumulate((-(-count // 128) * 128 for count in counts), initial=0)
    bounds = list(itertools.accumulate(counts, initial=0))
    a, packed = dg_aot.quantize(normal(m, k)), dg_aot.quantize(normal(bounds[-1], k))
    m_indices = torch.full((m,), -1, dtype=torch.int32, device=DEVICE)
    for group, (start, count) in enumerate(zip(starts, counts, strict=True)):
        m_indices[start : start + count] = group
    offsets = torch.tensor(bounds, dtype=torch.int32, device=DEVICE)
    out, peer_out, packed_out = normal(m, n), normal(m, n), normal(bounds[-1], n)
    error_of = _checker(a, weights[0], starts, counts)

    def ours(place: int) -> Tensor:
        return dg_aot.contiguous_gemm(a, weights[place % len(weights)], m_indices, out=out)

    def grouped(place: int) -> Tensor:
        return dg_aot.grouped_gemm(packed, weights[place % len(weights)], offsets, out=packed_out)

    def peer(place: int) -> None:
        b = tuple(weights[place % len(weights)])
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(tuple(a), b, peer_out, m_indices)

    contenders = {
        "dg_aot": Contender(ours, error_of),
        "dg_aot grouped": Contender(grouped, _checker(packed, weights[0], bounds[:-1], counts)),
        **_deep_gemms(deep_gemm, peer, peer_out, error_of),
    }
    return Lineup(contenders, len(weights))


def masked(options: Options, groups: int, expected_m: int, n: int, k: int) -> Lineup:
    deep_gemm = options.peer("deep_gemm")
    counts, weights = _rows_of_groups(groups, expected_m), weight_copies(groups, n, k)
    data, scale = dg_aot.quantize(normal(groups, MASKED_CAPACITY, k))
    a = (data, get_mn_major_tma_aligned_tensor(scale))
    masked_m = torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    out, peer_out = normal(groups, MASKED_CAPACITY, n), normal(groups, MASKED_CAPACITY, n)
    error_of = _checker(a, weights[0], [g * MASKED_CAPACITY for g in range(groups)], counts)

    def ours(place: int) -> Tensor:
        return dg_aot.masked_gemm(a, weights[place % len(weights)], masked_m, expected_m, out=out)

    def peer(place: int) -> None:
        b = tuple(weights[place % len(weights)])
        deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, peer_out, masked_m, expected_m)

    contenders = {
        "dg_aot": Contender(ours, error_of),
        **_deep_gemms(deep_gemm, peer, peer_out, error_of),
    }
    return Lineup(contenders, len(weights))
