"""The modules that `convert` can replace: how to tell them, and what stands in the way."""

from __future__ import annotations

from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.formats import NARROW_BLOCK, PLAIN_ACTIVATIONS, SCALE_BLOCK, WEIGHT_BLOCKS, any_of
from dg_aot.matmul.problem import K_MULTIPLE, MAX_GROUPS
from dg_aot.nn.hf.forms import Stored
from dg_aot.nn.hf.gates import gate_of, is_sorted, is_transposed
from dg_aot.nn.layer import QuantizedModule
from dg_aot.nn.scales import find_input_scale, read_scale, scale_names
from dg_aot.nn.state import Entry
from dg_aot.nn.trainable import TrainableExperts, TrainableLinear, is_distributed

FP8_KINDS = ("FP8Linear", "FbgemmFp8Linear", "CompressedLinear", "CompressedTensorsFP8Linear")
FP8_KINDS += ("FP8GroupedLinear", "FP8Experts")  # type: ignore[assignment]
_GROUPED = ("DeepseekV4GroupedLinear", "FP8GroupedLinear")


class Target(NamedTuple):
    """What the layers are to become."""

    format: str | None = None
    is_trainable: bool = False
    needs_values: bool = True
    """If not, weights on the meta device are no obstacle."""


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Empty unless the module is a linear layer or transformers' experts, and none of ours."""
    if isinstance(module, QuantizedModule):
        return ()
    if isinstance(module, nn.Linear) or (is_transposed(module) and hasattr(module, "nf")):
        return ("weight",)
    names = "gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj", "down_proj"
    stacks = (getattr(module, name, None) for name in names)
    is_stack = all(isinstance(stack, Tensor) and stack.dim() == 3 for stack in stacks)
    return names if is_stack and not hasattr(module, "gate_proj") else ()


def is_grouped(module: nn.Module) -> bool:
    return type(module).__name__ in _GROUPED


def is_turned(module: nn.Module) -> bool:
    """Whether its weights lie otherwise than the kernels read them."""
    return is_transposed(module) or not getattr(module, "is_concatenated", True)


def unwrapped(name: str) -> str:
    """A layer's name before PEFT put an adapter on it."""
    return name.replace(".base_layer", "")


def foreign_kind(module: nn.Module) -> str | None:
    """Why a layer that has no `weight_names`, yet multiplies by matrices, stays as it is."""
    holds_matrices = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    if holds_matrices and "Expert" in type(module).__name__:
        return None if isinstance(module, QuantizedModule) else "its weights have another layout"
    return None


def float_dtype(model: nn.Module) -> torch.dtype:
    """The type of the first parameter that is neither an FP8 weight nor a scale."""
    for name, parameter in model.named_parameters():
        if parameter.dtype in FLOAT_TYPES and not name.endswith(("_scale", "_scale_inv")):
            return parameter.dtype
    return torch.bfloat16


def obstacle(name: str, module: Any, target: Target) -> str | None:
    """Why the module must stay. Raises for FP8 weights in a block that has no recipe."""
    kind, names = type(module), weight_names(module)
    if _overrides_forward(module):
        return "it has a forward of its own, set on the instance"
    if nn.utils.parametrize.is_parametrized(module):
        return "it is parametrised, so that each call computes its weight"
    if kind.__call__ is not nn.Module.__call__:
        return f"{kind.__name__} has a __call__ of its own"
    for weight_name in names:
        if reason := _weight_obstacle(name, module, weight_name, target):
            return reason
    if isinstance(module, nn.Linear):
        is_known = kind.__name__ in FP8_KINDS + _GROUPED
        is_known |= kind.forward in (nn.Linear.forward, TrainableLinear.forward)
    else:
        is_known = (
            package(kind.forward) == "transformers" or kind.forward is TrainableExperts.forward
        )
    if not is_known:
        return f"{kind.__name__} has a forward of its own"
    gate = gate_of(module) if len(names) > 1 else {"activation": "silu"}
    if gate is None:
        return "its activation is none that `moe` has"
    if len(names) > 1 and module.down_proj.shape[0] > MAX_GROUPS:
        return f"it has over {MAX_GROUPS} experts"
    if is_grouped(module) and (
        target.format or module.out_features % (module.n_groups * SCALE_BLOCK)
    ):
        return f"its groups need FP8, and a multiple of {SCALE_BLOCK} rows each"
    is_special = is_turned(module) or is_grouped(module) or is_sorted(module)
    is_special |= len(names) > 1 and getattr(module, "has_bias", False)
    if target.is_trainable and (is_special or gate["activation"] not in PLAIN_ACTIVATIONS):
        return f"trainable=True has no weight gradient for {kind.__name__}"
    return None


def _weight_obstacle(name: str, module: nn.Module, weight_name: str, target: Target) -> str | None:
    weight, multiple = module._parameters.get(weight_name), K_MULTIPLE
    if weight is None:
        return "its weight is no parameter, but packed or computed"
    is_split = target.is_trainable and isinstance(module, nn.Linear) and is_distributed(weight)
    if type(weight) not in (Tensor, nn.Parameter, Entry) and not is_split:
        return f"its weight is a {type(weight).__name__}"
    if target.needs_values and weight.is_meta:
        return "its weight is not loaded"
    if weight.dtype not in (checks.FP8, *FLOAT_TYPES):
        return f"its weight has dtype {weight.dtype}"
    if weight.dtype != checks.FP8:
        multiple = NARROW_BLOCK if target.format else K_MULTIPLE
    elif is_turned(module):
        return "its FP8 weights are transposed or interleaved"
    k = weight.shape[-2 if is_transposed(module) else -1]
    if not weight.numel() or k % multiple:
        return f"it takes {k} features, which is no multiple of {multiple}"
    if weight.dtype == checks.FP8:
        held_weight(name, module, weight_name)
    return None


def is_compressed_fp8(module: nn.Module) -> bool:
    scheme = getattr(module, "quantization_scheme", None)
    weights = getattr(scheme, "weights", None)
    return weights is not None and (weights.type, weights.num_bits) == ("float", 8)


def package(function: Any) -> str:
    """Where its code lives. `__module__` may have been copied from a function that it wraps."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def _overrides_forward(module: nn.Module) -> bool:
    """Two wrappers do not count, since the new layer does their work too."""
    forward = vars(module).get("forward")
    if package(forward) == "accelerate":
        forward = vars(module).get("_old_forward")
    if package(forward) == "compressed_tensors":
        return not is_compressed_fp8(module)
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
