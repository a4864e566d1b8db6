"""FP8 weights and their scales inside a module: how they are held, cast and loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from dg_aot.backends.strides import FLOAT_TYPES
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.families.recipe import SCALE_BLOCK, scale_shape
from dg_aot.nn.peft_hook import extend_peft
from dg_aot.nn.readers import warn_of_raw_read
from dg_aot.ops import checks
from dg_aot.ops.quantize import dequantize, quantize
from dg_aot.sizes import ceil_div

WEIGHT_BLOCK = (SCALE_BLOCK, SCALE_BLOCK)
E8M0_TYPES = (torch.uint8, torch.float8_e8m0fnu)
Device = torch.device | str | int | None

_E8M0_NAN = 255
_ALIGNMENT = 16
_BITS = {checks.FP8: torch.uint8, torch.float32: torch.int32}


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


def widened(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return dequantize((_aligned(data.detach()), scale.detach()), dtype)


def _aligned(data: Tensor) -> Tensor:
    """A tensor that is mapped from a file may start anywhere."""
    data = data.contiguous()
    has_address = type(data) is Tensor and data.device.type in checks.ADDRESSED_DEVICES
    return data.clone() if has_address and data.data_ptr() % _ALIGNMENT else data


def scale_names(weight_name: str) -> tuple[str, ...]:
    """DeepSeek-V3's name, which is ours, then compressed-tensors' and DeepSeek-V4's."""
    names = (f"{weight_name}_scale_inv", f"{weight_name}_scale")
    stem = weight_name.removesuffix("weight")
    return (*names, f"{stem}scale") if stem != weight_name else names


def find_scale(weight_name: str, names: Container[str]) -> str | None:
    return next((name for name in scale_names(weight_name) if name in names), None)


def check_size(name: str, value: object, multiple: int = 1) -> int:
    size = checks.integer(name, value)
    if size < 1 or size % multiple:
        raise InputValueError(f"{name} is {size}, but must be a positive multiple of {multiple}")
    return size


def float_scale(name: str, scale: Tensor, weight_shape: tuple[int, ...]) -> Tensor:
    """A checkpoint's scale in FP32, once its shape shows 128×128 blocks."""
    needed = scale_shape(weight_shape, WEIGHT_BLOCK)
    if scale.dim() == len(weight_shape) + 2 and scale.shape[-3] == scale.shape[-1] == 1:
        scale = scale[..., 0, :, 0]  # ModelOpt keeps a dimension for each side of a block
    if scale.shape != needed and not (scale.numel() == 1 and set(needed) == {1}):
        raise InputValueError(
            f"{name} has shape {list(scale.shape)}, which for a weight of {list(weight_shape)} "
            f"means {_block_of(scale, weight_shape)}. dg_aot needs the block size 128×128, so "
            f"{list(needed)}; dequantise the weight and quantise it again"
        )
    scale = scale.detach().reshape(needed)
    if scale.dtype in E8M0_TYPES:
        exponent = scale.view(torch.uint8).int()
        bits = torch.where(exponent == 0, 1 << 22, exponent << 23)  # 2^-127 is subnormal
        return torch.where(exponent == _E8M0_NAN, torch.nan, bits.view(torch.float32))
    if scale.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise InputTypeError(f"{name} has dtype {scale.dtype}, but needs FP32, BF16, FP16 or E8M0")
    return scale.float()


def _block_of(scale: Tensor, weight_shape: tuple[int, ...]) -> str:
    if scale.numel() == 1:
        return "one scale for the whole tensor"
    if scale.dim() != len(weight_shape) or not scale.numel():
        return "a scale for each row, or no block size at all"
    sides = (ceil_div(*pair) for pair in zip(weight_shape[-2:], scale.shape[-2:], strict=True))
    return "a block size of " + "×".join(str(1 << (side - 1).bit_length()) for side in sides)


class QuantizedModule(nn.Module):
    """Each of `weight_names` is an FP8 parameter, with an FP32 `<name>_scale_inv` beside it.

    Despite its name, which is that of DeepSeek-V3's checkpoints, the scale multiplies.
    """

    weight_names: ClassVar[tuple[str, ...]]
    pow2_scales: bool
    replaces_float = False
    """Whether code that was written for a float layer may still read this one's weights."""

    def __init__(self) -> None:
        super().__init__()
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
        self._set_weight(
            name,
            torch.zeros(shape, dtype=checks.FP8, device=device),
            torch.ones(scale_shape(shape, WEIGHT_BLOCK), dtype=torch.float32, device=device),
        )

    def _set_weight(self, name: str, data: Tensor, scale: Tensor) -> None:
        setattr(self, name, frozen(_aligned(data.detach())))
        setattr(self, scale_names(name)[0], frozen(scale.contiguous()))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Casts such as `.half()` move the weights and scales, but never change their types."""
        names = [n for name in self.weight_names for n in (name, scale_names(name)[0])]
        protected = [getattr(self, name) for name in names]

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
        pair = quantize(weight, WEIGHT_BLOCK, pow2_scales=self.pow2_scales)
        state_dict[key], state_dict[scale_names(key)[0]] = pair

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in self.weight_names:
            key, shape = prefix + name, getattr(self, name).shape
            if key in state_dict:
                if state_dict[key].shape != shape:
                    continue  # torch names that mismatch
                self._quantize_entry(state_dict, key, name)
            if found := find_scale(key, state_dict):
                state_dict[scale_names(key)[0]] = float_scale(found, state_dict.pop(found), shape)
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
