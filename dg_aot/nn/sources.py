"""The modules that `convert` can replace: how to tell them, and what stands in the way."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.formats import WEIGHT_BLOCKS, any_of
from dg_aot.matmul.problem import K_MULTIPLE, MAX_GROUPS
from dg_aot.nn.experts import Experts
from dg_aot.nn.forms import Stored
from dg_aot.nn.gates import gate_of
from dg_aot.nn.linear import Linear
from dg_aot.nn.readers import Candidate
from dg_aot.nn.scales import find_input_scale, read_scale, scale_names
from dg_aot.nn.trainable import TrainableExperts, TrainableLinear
from dg_aot.nn.weights import QuantizedModule, frozen, widened

_FP8_LINEARS = ("FP8Linear", "FbgemmFp8Linear", "CompressedLinear", "CompressedTensorsFP8Linear")
_NOT_PLAIN = "its experts are not plain SiLU- or GELU-gated ones without a bias"
_COMMON = {*dir(nn.Module()), "_hf_hook", "_old_forward"}
_LINEAR = Candidate(Linear.weight_names, {*_COMMON, "in_features", "out_features", "bias"})
_EXPERTS = Candidate(
    Experts.weight_names, {*_COMMON, "num_experts", "hidden_size", "intermediate_size"}
)


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Empty unless the module is a linear layer, or transformers' stack of experts."""
    if isinstance(module, nn.Linear):
        return Linear.weight_names
    stacks = (getattr(module, name, None) for name in Experts.weight_names)
    is_stack = all(isinstance(stack, Tensor) and stack.dim() == 3 for stack in stacks)
    return Experts.weight_names if is_stack and not isinstance(module, QuantizedModule) else ()


def candidate(module: nn.Module) -> Candidate:
    return _LINEAR if isinstance(module, nn.Linear) else _EXPERTS


def foreign_kind(module: nn.Module) -> str | None:
    """Why a layer that has no `weight_names`, yet multiplies by matrices, stays as it is."""
    kind = type(module).__name__
    if kind == "Conv1D":
        return "it is a Conv1D, and no torch.nn.Linear"
    holds_matrices = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    if holds_matrices and "Expert" in kind and not isinstance(module, QuantizedModule):
        return _NOT_PLAIN
    return None


def float_dtype(model: nn.Module) -> torch.dtype:
    """The type of the first parameter that is neither an FP8 weight nor a scale."""
    for name, parameter in model.named_parameters():
        if parameter.dtype in FLOAT_TYPES and not name.endswith(("_scale", "_scale_inv")):
            return parameter.dtype
    return torch.bfloat16


def shows_fp8(module: nn.Module) -> bool:
    """Whether code that reads its weights finds FP8 there already."""
    weight = getattr(module, weight_names(module)[0], None)
    return getattr(weight, "dtype", None) == checks.FP8 and not _is_compressed_fp8(module)


def obstacle(name: str, module: nn.Module, loaded: bool) -> str | None:
    """Why the module must stay. Raises for FP8 weights in a block that has no recipe."""
    kind = type(module)
    if module._forward_hooks or module._forward_pre_hooks:
        return "it has forward hooks"
    if _overrides_forward(module):
        return "it has a forward of its own, set on the instance"
    if nn.utils.parametrize.is_parametrized(module):
        return "it is parametrised, so that each call computes its weight"
    if kind.__call__ is not nn.Module.__call__:
        return f"{kind.__name__} has a __call__ of its own"
    if isinstance(module, nn.Linear):
        is_plain = kind.forward in (nn.Linear.forward, TrainableLinear.forward)
        if not is_plain and kind.__name__ not in _FP8_LINEARS:
            return f"{kind.__name__} has a forward of its own"
    elif gate_of(module) is None:
        return _NOT_PLAIN
    elif _package(kind.forward) != "transformers" and kind.forward is not TrainableExperts.forward:
        return f"{kind.__name__} has a forward of its own"
    elif module.get_parameter("down_proj").shape[0] > MAX_GROUPS:
        return f"it has over {MAX_GROUPS} experts"
    for weight_name in weight_names(module):
        weight = getattr(module, weight_name, None)
        if weight is None:
            return "its weight is packed in another form"
        if type(weight) not in (Tensor, nn.Parameter):
            return f"its weight is a {type(weight).__name__}"
        if loaded and weight.is_meta:
            return "its weight is not loaded"
        if not weight.numel() or weight.shape[-1] % K_MULTIPLE:
            return f"it takes {weight.shape[-1]} features, which is no multiple of {K_MULTIPLE}"
        if weight.dtype == checks.FP8:
            held_weight(name, module, weight_name)
        elif weight.dtype not in FLOAT_TYPES:
            return f"its weight has dtype {weight.dtype}"
    return None


def replacement(module: nn.Module, weights: list[Stored], pow2_scales: bool) -> nn.Module:
    new: QuantizedModule
    if isinstance(module, nn.Linear):
        new = Linear._of(weights[0], module.bias, pow2_scales)
    else:
        new = Experts._of(*weights, pow2_scales=pow2_scales, **(gate_of(module) or {}))
    new.replaces_float = True
    return _in_place_of(module, new)


def make_trainable(module: nn.Module, pow2_scales: bool) -> None:
    if isinstance(module, nn.Linear):
        TrainableLinear.adopt(module, pow2_scales=pow2_scales)
    else:
        TrainableExperts.adopt(module, pow2_scales=pow2_scales, fp8_gate=gate_of(module))
    for wrapped in "forward", "_old_forward":  # they lead to the former class's
        vars(module).pop(wrapped, None)
    _in_place_of(module, module)


def _in_place_of(module: nn.Module, new: nn.Module) -> nn.Module:
    if hook := vars(module).get("_hf_hook"):  # it brings the inputs to this layer's device
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
    return new.train(module.training)


def widen_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets a layer that was left load from a model in which it was converted.

    torch would cast the FP8 values to the layer's type, without their scales.
    """
    for name in weight_names(module):
        key, weight = prefix + name, getattr(module, name, None)
        scale_key = scale_names(key)[0]
        is_fp8 = key in state and state[key].dtype == checks.FP8 and scale_key in state
        if is_fp8 and weight is not None and weight.dtype in FLOAT_TYPES:
            _, scale = read_scale(scale_key, state.pop(scale_key), state[key].shape)
            state.pop(f"{prefix}input_scale", None)
            state[key] = widened(state[key], scale, weight.dtype)


def leave_compressed_tensors(model: nn.Module) -> None:
    """Makes plain float layers of the FP8 ones that compressed-tensors has left in the model.

    It would dequantise them at the first call, with a hook that can be neither copied nor saved.
    """
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or not _is_compressed_fp8(module):
            continue
        if module.weight.dtype == checks.FP8:
            try:
                held = held_weight(name, module, "weight")
            except InputValueError:
                continue
            if held is None:
                continue
            module.weight = frozen(widened(held.data, held.scale, float_dtype(model)))
        if _package(module.forward) == "compressed_tensors":
            del module.forward
        for key in [*module._parameters, *vars(module)]:
            if key.startswith(("weight_", "input_", "quantization_")):
                delattr(module, key)
    for module in model.modules():
        hook = vars(module).get("ct_decompress_hook")
        if hook and not any(hasattr(inner, "quantization_scheme") for inner in module.modules()):
            hook.remove()
            del module.ct_decompress_hook


def _is_compressed_fp8(module: nn.Module) -> bool:
    scheme = getattr(module, "quantization_scheme", None)
    weights = getattr(scheme, "weights", None)
    return weights is not None and (weights.type, weights.num_bits) == ("float", 8)


def _package(function: Any) -> str:
    """Where its code lives. `__module__` may have been copied from a function that it wraps."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def _overrides_forward(module: nn.Module) -> bool:
    """Two wrappers do not count, since the new layer does their work too."""
    forward = vars(module).get("forward")
    if _package(forward) == "accelerate":
        forward = vars(module).get("_old_forward")
    if _package(forward) == "compressed_tensors":
        return not _is_compressed_fp8(module)
    return forward is not None and forward != MethodType(type(module).forward, module)


def held_weight(name: str, module: nn.Module, weight_name: str) -> Stored | None:
    """An FP8 weight, with the scales that its module has, if it has any."""
    size, data = getattr(module, "block_size", None), getattr(module, weight_name).detach()
    if size is not None and tuple(size) not in WEIGHT_BLOCKS:
        raise InputValueError(
            f"{name} has the block size {'×'.join(map(str, size))}, but dg_aot takes "
            f"{any_of(WEIGHT_BLOCKS)}; dequantise the checkpoint and convert that"
        )
    tensors = dict(module.named_parameters(recurse=False)) | dict(
        module.named_buffers(recurse=False)
    )
    for scale_name in scale_names(weight_name):
        if isinstance(scale := getattr(module, scale_name, None), Tensor):
            likely = [tuple(size)] if size else []
            block, scale = read_scale(f"{name}.{scale_name}", scale, data.shape, likely)
            static = block[1] is None and find_input_scale(weight_name, tensors)
            inputs = tensors[static].detach().float().flatten() if static else None
            return Stored(data, scale, block, inputs)
    return None
