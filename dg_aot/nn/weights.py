"""FP8 weights and their scales inside a module: how they are held, cast and loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import E8M0_TYPES, FLOAT_TYPES
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.formats import (
    NARROW_BLOCK,
    PER_ROW,
    PER_TENSOR,
    WEIGHT_BLOCK,
    WEIGHT_BLOCKS,
    Block,
    checked_block,
    scale_shape,
)
from dg_aot.nn.forms import Form, Stored
from dg_aot.nn.peft_hook import extend_peft
from dg_aot.nn.readers import warn_of_raw_read
from dg_aot.nn.scales import exactly_in, find_scale, fitted_scale, in_type, scale_names
from dg_aot.ops.quantize.op import dequantize, quantize

Device = torch.device | str | int | None

_E8M0 = E8M0_TYPES[0]
_ALIGNMENT = 16
_BITS = {checks.FP8: torch.uint8, _E8M0: torch.uint8, torch.float32: torch.int32}


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


def quantized(weight: Tensor, block: Block, pow2_scales: bool) -> Stored:
    block = checked_block(block, WEIGHT_BLOCKS)
    return Stored(*quantize(weight, block, pow2_scales=pow2_scales), block)


def widened(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return dequantize((_aligned(data.detach()), scale.detach()), dtype)


def _aligned(data: Tensor) -> Tensor:
    """A tensor that is mapped from a file may start anywhere."""
    data = data.contiguous()
    has_address = type(data) is Tensor and data.device.type in checks.ADDRESSED_DEVICES
    return data.clone() if has_address and data.data_ptr() % _ALIGNMENT else data


def check_size(name: str, value: object, multiple: int = 1) -> int:
    size = checks.integer(name, value)
    if size < 1 or size % multiple:
        raise InputValueError(f"{name} is {size}, but must be a positive multiple of {multiple}")
    return size


def refuse_cast(weight: Tensor) -> None:
    if weight.dtype in FLOAT_TYPES:
        raise InputTypeError(
            f"this layer's FP8 weights were cast to {weight.dtype}, which also rounds their "
            "scales; under FSDP, leave out the policy's param_dtype and use torch.autocast"
        )


class QuantizedModule(nn.Module):
    """Each of `weight_names` is an FP8 parameter, with a `<name>_scale_inv` beside it.

    Despite its name, which is that of DeepSeek-V3's checkpoints, the scale multiplies. It is FP32,
    or E8M0 for 1×32 blocks with `pow2_scales`, where FP32 would add a tenth to the weights' bytes.
    """

    weight_names: ClassVar[tuple[str, ...]]
    pow2_scales: bool
    block: Block
    origins: Mapping[str, tuple[Form | None, Tensor | None]] = {}
    """For saving: each weight's form in its checkpoint, and its inputs' static scales."""
    replaces_float = False
    """Whether code that was written for a float layer may still read this one's weights."""

    def __init__(self, block: Block, pow2_scales: bool) -> None:
        super().__init__()
        self.block, self.pow2_scales = checked_block(block, WEIGHT_BLOCKS), pow2_scales
        extend_save_pretrained()
        extend_peft()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        extend_save_pretrained()
        extend_peft()

    def __getattr__(self, name: str) -> Any:
        parameter = self.__dict__.get("_parameters", {}).get(name)
        if parameter is None:
            return super().__getattr__(name)
        if self.replaces_float and name in self.weight_names and not is_compiling():
            caller, scale_name = sys._getframe(1), f"{name}_scale_inv"
            if scale_name not in caller.f_code.co_names:
                warn_of_raw_read(caller, name, scale_name)
        return parameter

    def _add_weight(self, name: str, shape: tuple[int, ...], device: Device) -> None:
        data = torch.zeros(shape, dtype=checks.FP8, device=device)
        scale = torch.ones(scale_shape(shape, self.block), dtype=torch.float32, device=device)
        self._set_weight(name, Stored(data, scale, self.block))

    def _set_weight(self, name: str, weight: Stored) -> None:
        scale = weight.scale
        if self.block == PER_TENSOR and self._has_parts(name):
            scale = scale.expand(scale_shape(weight.data.shape, PER_ROW))
        elif self.block == (1, NARROW_BLOCK) and self.pow2_scales:
            narrowed = exactly_in(scale, _E8M0)
            scale = scale if narrowed is None else narrowed
        setattr(self, name, frozen(_aligned(weight.data.detach())))
        setattr(self, scale_names(name)[0], frozen(scale.contiguous()))
        if weight.form or weight.input_scales is not None:
            self.origins = {**self.origins, name: (weight.form, weight.input_scales)}

    def _has_parts(self, name: str) -> bool:
        """Then one scale for each part is held as one for each row, which is exact."""
        return False

    def _fitted(self, key: str, scale: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
        """A stored scale, as this layer holds that of the weight `name`, or of a part of it."""
        own = getattr(self, scale_names(name)[0])
        by_row = self.block == PER_TENSOR and own.shape[-2] > 1
        return in_type(key, fitted_scale(key, scale, shape, self.block, by_row), own.dtype)

    def _recipe_repr(self) -> str:
        block = "" if self.block == WEIGHT_BLOCK else f", block={self.block}"
        return f"pow2_scales={self.pow2_scales}{block}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Casts such as `.half()` move the weights and scales, but never change their types."""
        names = [n for name in self.weight_names for n in (name, scale_names(name)[0])]
        protected = [getattr(self, name, None) for name in (*names, "input_scale")]

        def keeping_types(tensor: Tensor) -> Tensor:
            if not any(tensor is other for other in protected):
                return fn(tensor)
            bits = tensor.view(_BITS[tensor.dtype])
            moved = fn(bits)
            if moved is bits:
                return tensor
            return (
                moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)
            )

        return super()._apply(keeping_types, recurse)  # type: ignore[no-untyped-call]

    def _quantize_entry(self, state_dict: dict[str, Any], key: str, name: str) -> None:
        """Replaces a float weight, which is for `name`, with FP8 values and their scales."""
        weight = checks.tensor(key, state_dict[key], (checks.FP8, *FLOAT_TYPES))
        if weight.dtype == checks.FP8:
            return
        if scale_key := find_scale(key, state_dict):
            raise InputTypeError(
                f"{key} has dtype {weight.dtype} and comes with {scale_key}, which may or may not "
                f"have been applied; pass it as {checks.FP8}, or its true values without the scale"
            )
        own = getattr(self, name)
        weight = weight.detach().to(weight.device if own.is_meta else own.device)
        pair = quantize(weight, self.block, pow2_scales=self.pow2_scales)
        state_dict[key], state_dict[scale_names(key)[0]] = pair

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in self.weight_names:
            key, shape = prefix + name, getattr(self, name).shape
            if key in state_dict:
                if state_dict[key].shape != shape:
                    continue  # torch names that mismatch
                self._quantize_entry(state_dict, key, name)
            if found := find_scale(key, state_dict):
                scale = self._fitted(found, state_dict.pop(found), name, shape)
                state_dict[scale_names(key)[0]] = scale.contiguous()
        super()._load_from_state_dict(state_dict, prefix, *rest)
        for name in self.weight_names:
            data = getattr(self, name).detach()
            if (aligned := _aligned(data)) is not data:  # `assign=True` took it as it was
                setattr(self, name, frozen(aligned))


def extend_save_pretrained() -> None:
    """Sends transformers' models that hold one of these modules to `saving`, and no others.

    It wraps the base class's method, since a layer cannot know which models will come to hold it.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or hasattr(base.save_pretrained, "saves_dg_aot"):
        return
    original = base.save_pretrained

    @wraps(original)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        from dg_aot.nn.saving import save

        saves_adapter = getattr(self, "_hf_peft_config_loaded", False)
        if saves_adapter or not any(isinstance(m, QuantizedModule) for m in self.modules()):
            return original(self, *args, **kwargs)
        return save(original, self, *args, **kwargs)

    vars(save_pretrained)["saves_dg_aot"] = True
    base.save_pretrained = save_pretrained
