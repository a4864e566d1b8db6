"""Runs the conversions against the reference."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.trials import TOLERANCE, relative_error, uneven
from dg_aot.formats import BLOCKS, TOKEN_BLOCKS
from dg_aot.ops.quantize.op import dequantize, quantize, silu_mul_quantize

_FORMS: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    **{f"block={block}": partial(quantize, block=block) for block in BLOCKS},
    **{f"SiLU, block={block}": partial(silu_mul_quantize, block=block) for block in TOKEN_BLOCKS},
}


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    # Small inputs have functions of their own.
    inputs = [uneven((rows, 1040), torch.device("cpu")).bfloat16() for rows in (300, 4100)]
    signs = []
    for (name, form), x in itertools.product(_FORMS.items(), inputs):
        error = relative_error(dequantize(form(x.cuda(device.index))).cpu(), dequantize(form(x)))
        if not error <= TOLERANCE:
            signs.append(f"relative error {error:.1e}: {name}")
    return dict.fromkeys(names, "; ".join(signs)) if signs else {}
