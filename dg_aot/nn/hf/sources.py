"""The modules that `convert` can replace: how to tell them, and what stands in the way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dg_aot.checkpoints.layout import is_a, turn_of
from dg_aot.checkpoints.scales import SCALES
from dg_aot.checkpoints.spelling import names_of, read_weight
from dg_aot.checkpoints.stored import Stored
from dg_aot.dispatch.operands import FLOAT_TYPES, FP8
from dg_aot.errors import InputValueError
from dg_aot.formats import PLAIN_ACTIVATIONS, SCALE_BLOCK, WEIGHT_BLOCKS, any_of
from dg_aot.matmul.problem import K_MULTIPLE, MAX_GROUPS
from dg_aot.nn.hf.gates import gate_of, is_sorted
from dg_aot.nn.layer import QuantizedModule
from dg_aot.nn.state import Entry
from dg_aot.nn.trainable import TrainableExperts, TrainableLinear, is_distributed
from dg_aot.weights.pieces import CODECS

OF_QUANTIZERS = ("weight_", "input_", "quantization_")
FP8_KINDS = ("FP8Linear", "FbgemmFp8Linear", "CompressedLinear", "CompressedTensorsFP8Linear")
FP8_KINDS += ("FP8GroupedLinear", "FP8Experts")  # type: ignore[assignment]
_GROUPED = ("DeepseekV4GroupedLinear", "FP8GroupedLinear")


class Target(NamedTuple):
    """What the layers are to become."""

    format: str | None = None
    is_trainable: bool = False
    stored: Mapping[str, str | None] = {}
    """The formats of the weights that come quantised from their files."""


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Empty unless the module is a linear layer or transformers' experts, and none of ours."""
    if isinstance(module, QuantizedModule):
        return ()
    if isinstance(module, nn.Linear) or is_a(module, "Conv1D"):
        return ("weight",)
    names = "gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj", "down_proj"
    stacks = (getattr(module, name, None) for name in names)
    is_stack = all(isinstance(stack, Tensor) and stack.dim() == 3 for stack in stacks)
    return names if is_stack and not hasattr(module, "gate_proj") else ()


def is_grouped(module: nn.Module) -> bool:
    return type(module).__name__ in _GROUPED


def parameter(module: nn.Module, name: str) -> Any:
    return module._parameters.get(name, module._parameters.get(f"{name}_packed"))


def shape_of(module: Any, name: str) -> tuple[int, ...]:
    """That of the weight's floats, as the kernels read them."""
    if (weight := module._parameters.get(name)) is None:
        return module.out_features, module.in_features
    *stack, n, k = weight.shape
    n, k = (k, n) if turn_of(module).is_transposed else (n, k)
    return (*stack, n, k if weight.is_floating_point() else 2 * k)


def unwrapped(name: str) -> str:
    """A layer's name before PEFT put an adapter on it."""
    return name.replace(".base_layer", "")


def foreign_kind(module: nn.Module) -> str | None:
    """Why a layer that has no `weight_names`, yet multiplies by matrices, stays as it is."""
    holds_matrices = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    is_foreign = "Expert" in type(module).__name__ and not isinstance(module, QuantizedModule)
    return "its weights have another layout" if is_foreign and holds_matrices else None


def float_dtype(model: nn.Module) -> torch.dtype:
    """The type of the first parameter that is neither an FP8 weight nor a scale."""
    scales = "_scale", "_scale_inv"
    kinds = (each.dtype for name, each in model.named_parameters() if not name.endswith(scales))
    return next((kind for kind in kinds if kind in FLOAT_TYPES), torch.bfloat16)


def obstacle(name: str, module: Any, target: Target) -> str | None:
    """Why the module must stay. Raises for FP8 weights in a block that has no recipe."""
    kind, names = type(module), weight_names(module)
    if _overrides_forward(module, f"{name}.weight" in target.stored):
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
        is_known = package(kind.forward) == "transformers"
        is_known |= kind.forward is TrainableExperts.forward
    if not is_known:
        return f"{kind.__name__} has a forward of its own"
    gate = gate_of(module) if len(names) > 1 else {"activation": "silu"}
    if gate is None:
        return "its activation is none that `moe` has"
    if len(names) > 1 and module.down_proj.shape[0] > MAX_GROUPS:
        return f"it has over {MAX_GROUPS} experts"
    if len({target.stored.get(f"{name}.{own}", "floats") for own in names}) > 1:
        return "its checkpoint stores its projections in different formats"
    format = target.stored.get(f"{name}.weight", target.format)
    if is_grouped(module) and (format or module.out_features % (module.n_groups * SCALE_BLOCK)):
        return f"its groups need FP8, and a multiple of {SCALE_BLOCK} rows each"
    is_special = any(turn_of(module)) or is_grouped(module) or is_sorted(module)
    is_special |= len(names) > 1 and getattr(module, "has_bias", False)
    if target.is_trainable and (is_special or gate["activation"] not in PLAIN_ACTIVATIONS):
        return f"trainable=True has no weight gradient for {kind.__name__}"
    return None


def _weight_obstacle(name: str, module: nn.Module, own: str, target: Target) -> str | None:
    weight, is_stored = parameter(module, own), f"{name}.{own}" in target.stored
    if weight is None:
        return "its weight is no parameter, but packed or computed"
    is_split = target.is_trainable and isinstance(module, nn.Linear) and is_distributed(weight)
    if type(weight) not in (Tensor, nn.Parameter, Entry) and not is_split:
        return f"its weight is a {type(weight).__name__}"
    if weight.dtype not in (FP8, *FLOAT_TYPES) and (weight.is_floating_point() or not is_stored):
        return f"its weight has dtype {weight.dtype}"
    if weight.dtype == FP8 and any(turn_of(module)) and not is_stored:
        return "its FP8 weights are transposed or interleaved"
    codec = None if is_stored or weight.dtype == FP8 else CODECS.get(target.format or "")
    k, multiple = shape_of(module, own)[-1], codec.group if codec else K_MULTIPLE
    if not weight.numel() or k % multiple:
        return f"it takes {k} features, which is no multiple of {multiple}"
    if weight.dtype == FP8 and not (held_weight(name, module, own) or is_stored):
        raise InputValueError(f"{name} has FP8 weights but no {own}_scale_inv")
    return None


def unfit_for_fp8_layers(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Those of these float layers that transformers loads in no usual form of FP8, and why."""
    unfit, head = {}, model.get_output_embeddings()
    for name in names:
        layer = model.get_submodule(name)
        gate = gate_of(layer) if len(weight_names(layer)) > 1 else None
        has_bias = getattr(layer, "down_proj_bias", None) is not None
        if layer is head:
            unfit[name] = "transformers loads the output head only in float"
        elif any(turn_of(layer)):
            unfit[name] = "its projections are not stored as plain matrices"
        elif has_bias or (gate and gate["activation"] not in PLAIN_ACTIVATIONS):
            unfit[name] = "transformers' FP8 experts lack its biases or its activation"
    return unfit


@contextmanager
def brought_in(module: Any) -> Iterator[bool]:
    """Whether accelerate has offloaded the module. If so, it has its tensors for this while."""
    if not getattr(vars(module).get("_hf_hook"), "offload", False):
        yield False
        return
    from accelerate.utils import align_module_device

    with align_module_device(module, "cpu"):
        yield True


def leave_compressed_tensors(module: nn.Module) -> None:
    if hasattr(module, "quantization_scheme"):
        if package(module.forward) == "compressed_tensors":
            del module.forward
        for key in [*module._parameters, *vars(module)]:
            if key.startswith(OF_QUANTIZERS):
                delattr(module, key)


def package(function: Any) -> str:
    """Where its code lives. `__module__` may have been copied from a function that it wraps."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def _overrides_forward(module: Any, is_stored: bool) -> bool:
    """These wrappers do not count, since the new layer does their work too."""
    forward = vars(module).get("forward")
    if package(forward) == "accelerate":
        forward = vars(module).get("_old_forward")
    if package(forward) == "compressed_tensors" and hasattr(module, "_original_forward_func"):
        forward = MethodType(module._original_forward_func, module)  # under its offloading
    if package(forward) == "compressed_tensors":
        own = module.quantization_scheme.weights
        return not is_stored and (own is None or (own.type, own.num_bits) != ("float", 8))
    return forward is not None and forward != MethodType(type(module).forward, module)


def held_weight(name: str, module: nn.Module, weight_name: str) -> Stored | None:
    """An FP8 weight, with the scales that its module has, if it has any."""
    size, key = getattr(module, "block_size", None), f"{name}.{weight_name}"
    if size is not None and tuple(size) not in WEIGHT_BLOCKS:
        raise InputValueError(
            f"{name} has the block size {'×'.join(map(str, size))}, but dg_aot takes "
            f"{any_of(WEIGHT_BLOCKS)}; dequantise the checkpoint and convert that"
        )
    tensors = dict(module.named_parameters(name, False)) | dict(module.named_buffers(name, False))
    part = {template: tensors[own] for template, own in names_of(key, tensors).items()}
    if not part.keys() & SCALES:
        return None
    return read_weight({key: part}, tensors[key].shape, [size and tuple(size)])[0]
