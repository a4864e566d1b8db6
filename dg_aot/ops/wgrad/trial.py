"""Runs each kernel for weight gradients against FP64."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.operands import FLOAT_TYPES, strides_of
from dg_aot.dispatch.trials import TOLERANCE, Sample, relative_error, uneven
from dg_aot.formats import WGRAD
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.sm90.config import Config
from dg_aot.ops.quantize.op import dequantize, quantize, quantize_both
from dg_aot.ops.wgrad.launch import WgradLaunch
from dg_aot.ops.wgrad.op import k_grouped_gemm
from dg_aot.ops.wgrad.spec import CONFIGS

_ENDS, _K, _SMS = (5, 5, 77, 1280, 1411, 1500), 1504, 10
_CASES = (
    (torch.float32, 392, True),
    (torch.float32, 392, False),
    (torch.bfloat16, 392, False),
    (torch.float32, 131, True),
)


def _inputs(tokens: int) -> tuple[Any, ...]:
    offsets = torch.tensor([tokens // 3, tokens])
    a, b = (quantize_both(uneven((tokens, cols)), offsets=offsets)[1] for cols in (72, 136))
    return a, b, offsets


SAMPLES = (Sample("k_grouped_gemm", k_grouped_gemm, _inputs, takes_out=True),)


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    errors = {name: signs_of_error(CONFIGS[name], device) for name in names}
    return {name: "; ".join(signs) for name, signs in errors.items() if signs}


def signs_of_error(config: Config, device: Device) -> list[str]:
    errors = {case: _error_of(config, device, *case) for case in _CASES}
    return [f"relative error {e:.1e}: {case}" for case, e in errors.items() if not e <= TOLERANCE]


def _error_of(config: Config, device: Device, dtype: torch.dtype, n: int, adds: bool) -> float:
    """The kernel's relative error. It runs on few SMs, so that each CTA takes several tiles."""
    gpu, m = torch.device("cuda", device.index), 300
    a, b = (quantize(uneven((rows, _K), gpu)) for rows in (m, n))
    out, ends = uneven((len(_ENDS), m, n), gpu).to(dtype), torch.tensor(_ENDS, device=gpu).int()
    wide_a, wide_b = (dequantize(q).double() for q in (a, b))
    parts = (slice(*pair) for pair in itertools.pairwise((0, *_ENDS)))
    expected = torch.stack([wide_a[:, part] @ wide_b[:, part].T for part in parts]) + adds * out
    strides = [strides_of(t, t.dim() - 2) for t in (*a, out, *b)]
    layout = GemmLayout(
        Problem("batched", m, n, _K, len(_ENDS), recipe=WGRAD.name),
        *strides,  # type: ignore[arg-type]
    )._replace(out_type=FLOAT_TYPES[dtype], accumulate=adds)
    addresses = (tensor.data_ptr() for tensor in (*a, *b, out))
    stream = torch.cuda.current_stream(gpu).cuda_stream
    WgradLaunch(config, device, layout, _SMS).start(
        layout, stream, *addresses, routing=ends.data_ptr()
    )  # type: ignore[misc]
    return relative_error(out, expected)
