"""The modules that `convert` can replace: how to tell them, and what stands in the way."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dg_aot.backends.strides import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.nn.experts import Experts
from dg_aot.nn.linear import Linear
from dg_aot.nn.weights import WEIGHT_BLOCK, QuantizedModule, float_scale, scale_names
from dg_aot.ops import checks
from dg_aot.ops.quantize import quantize
from dg_aot.plan.problem import K_MULTIPLE, MAX_GROUPS

_FP8_LINEARS = ("FP8Linear", "CompressedLinear")  # of transformers and compressed-tensors
_PLAIN_EXPERTS = {
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
    "has_post_expert_norm": False,
}


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Empty unless the module is a linear layer, or transformers' stack of experts."""
    if isinstance(module, nn.Linear):
        return Linear.weight_names
    stacks = (getattr(module, name, None) for name in Experts.weight_names)
    is_stack = all(isinstance(stack, Tensor) and stack.dim() == 3 for stack in stacks)
    return Experts.weight_names if is_stack and not isinstance(module, QuantizedModule) else ()


def obstacle(name: str, module: nn.Module, loaded: bool) -> str | None:
    """Why the module must stay. Raises for FP8 weights in another block size."""
    if module._forward_hooks or module._forward_pre_hooks:
        return "it has forward hooks"
    if isinstance(module, nn.Linear):
        kind = type(module)
        if kind.forward is not nn.Linear.forward and kind.__name__ not in _FP8_LINEARS:
            return f"{kind.__name__} has a forward of its own"
    elif not _is_plain_swiglu(module):
        return "its experts are not plain SiLU-gated ones without a bias"
    elif module.get_parameter("down_proj").shape[0] > MAX_GROUPS:
        return f"it has over {MAX_GROUPS} experts"
    for weight_name in weight_names(module):
        weight = getattr(module, weight_name)
        if type(weight) not in (Tensor, nn.Parameter):
            return f"its weight is a {type(weight).__name__}"
        if loaded and weight.is_meta:
            return "its weight is not loaded"
        if not weight.numel() or weight.shape[-1] % K_MULTIPLE:
            return f"it takes {weight.shape[-1]} features, which is no multiple of {K_MULTIPLE}"
        if weight.dtype == checks.FP8:
            _scale_of(name, module, weight_name)
        elif weight.dtype not in FLOAT_TYPES:
            return f"its weight has dtype {weight.dtype}"
    return None


def replacement(name: str, module: nn.Module, pow2_scales: bool) -> nn.Module:
    """FP8 weights are taken as they are, and float ones are quantised."""
    weights: list[tuple[Tensor, Tensor]] = []
    for weight_name in weight_names(module):
        weight = getattr(module, weight_name).detach()
        if weight.dtype == checks.FP8:
            weights.append((weight, _scale_of(name, module, weight_name)))
        else:
            weights.append(quantize(weight, WEIGHT_BLOCK, pow2_scales=pow2_scales))
    if isinstance(module, nn.Linear):
        return Linear._of(weights[0], module.bias, pow2_scales).train(module.training)
    return Experts._of(weights[0], weights[1], pow2_scales).train(module.training)


def _scale_of(name: str, module: nn.Module, weight_name: str) -> Tensor:
    block = getattr(module, "block_size", None)
    if block is not None and tuple(block) != WEIGHT_BLOCK:
        raise InputValueError(
            f"{name} has the block size {'×'.join(map(str, block))}, but dg_aot needs 128×128; "
            "dequantise the checkpoint and convert that"
        )
    for scale_name in scale_names(weight_name):
        if isinstance(scale := getattr(module, scale_name, None), Tensor):
            return float_scale(f"{name}.{scale_name}", scale, getattr(module, weight_name).shape)
    raise InputValueError(f"{name} has FP8 weights but no {scale_names(weight_name)[0]}")


def _is_plain_swiglu(module: nn.Module) -> bool:
    """transformers' experts state their layout in attributes, and their activation in a method."""
    gate = getattr(module, "_apply_gate", None)
    if gate is None or any(
        getattr(module, k, plain) != plain for k, plain in _PLAIN_EXPERTS.items()
    ):
        return False
    down = module.get_parameter("down_proj")
    sizes = torch.tensor([-1e4, -30, -3, -0.5, 0.5, 3, 30, 1e4], device="cpu")
    gates, ups = (
        torch.cartesian_prod(sizes, sizes)[:, :, None].expand(-1, 2, down.shape[2]).unbind(1)
    )
    try:
        with torch.no_grad():
            seen = gate(torch.cat([gates, ups], dim=1))
    except RuntimeError:  # it has weights of its own, on another device
        return False
    expected = nn.functional.silu(gates) * ups
    return seen.shape == expected.shape and torch.allclose(seen.float(), expected)
