"""Float operands that a kernel reads as rows, 16 bytes at a time, and numbers that it takes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import merged_stride, realigned
from dg_aot.errors import InputTypeError, InputValueError

LOAD_BYTES = 16
_MOST_FP32 = torch.finfo(torch.float32).max


class Rows:
    """How a kernel reads tensors of one form, `[..., cols]`. Where it cannot, it gets a copy."""

    def __init__(self, name: str, like: Tensor, alignment: int = LOAD_BYTES) -> None:
        stride, cols = merged_stride(like.shape[:-1], like.stride()[:-1]), like.shape[-1]
        is_readable = stride is not None and stride * like.itemsize % alignment == 0
        self._copies = not is_readable or (like.stride(-1) != 1 and cols > 1)
        self._name, self._alignment = name, alignment
        self._is_addressed = like.device.type in checks.ADDRESSED_DEVICES
        self.stride = cols if self._copies or stride is None else stride

    def readable(self, value: Tensor) -> Tensor:
        """The tensor or a copy, with rows that lie `stride` apart."""
        if not self._is_addressed:
            return value
        if not (address := value.data_ptr()):
            raise checks.no_memory(self._name, value)
        if self._copies:
            return value.detach().clone(memory_format=torch.contiguous_format)
        return realigned(value) if address % self._alignment else value


def finite(name: str, value: object, least: float = -math.inf) -> float:
    """Checks a number that a kernel takes as FP32."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise InputTypeError(f"{name} is a {type(value).__name__}, but must be a float")
    if not (least <= value and -_MOST_FP32 <= value <= _MOST_FP32):
        bound = f" and at least {least}" if least > -math.inf else ""
        raise InputValueError(f"{name} is {value}, but must be finite in FP32{bound}")
    return float(value)
