"""Makes a request for a gradient fail, where it would otherwise get none."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dg_aot.errors import UnsupportedError


# An operator, so that torch.compile can trace the backward pass without raising.
@torch.library.custom_op("dg_aot::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise UnsupportedError(
        "dg_aot.nn's modules are for inference and have no gradient; train the float model, or "
        "detach their inputs"
    )


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, anchor: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _refuse_gradient(gradient)


def without_gradient(result: Tensor, *inputs: Tensor | None) -> Tensor:
    """`result`, tied to the `inputs` that want a gradient so that `backward` raises."""
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                anchor = tensor[..., :0].to(result.dtype).sum()
                result = _NoGradient.apply(result, anchor)  # type: ignore[no-untyped-call]
    return result
