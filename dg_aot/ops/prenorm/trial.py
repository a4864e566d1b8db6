"""Runs the product ahead of a hyper-connection's norm against FP64."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.trials import TOLERANCE, relative_error, uneven
from dg_aot.ops.prenorm.op import prenorm_eagerly


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    gpu = torch.device("cuda", device.index)
    a, b = uneven((70, 4128), gpu).bfloat16(), uneven((26, 4128), gpu)
    d, squares = b.new_empty(3, 70, 26), b.new_empty(3, 70)
    prenorm_eagerly(a, b, d, squares)
    pairs = (d, a.double() @ b.double().T), (squares, a.double().square().sum(1))
    error = sum(relative_error(parts.sum(0), expected) for parts, expected in pairs)
    return {} if error <= TOLERANCE else dict.fromkeys(names, f"relative error {error:.1e}")
