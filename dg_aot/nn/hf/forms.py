"""The form in which a checkpoint stores a weight's scales, so that saving can write it again."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dg_aot.formats import NARROW_BLOCK, PER_ROW, PER_TENSOR, Block
from dg_aot.nn.scales import exactly_in

_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}


class Slot(NamedTuple):
    """One of the tensors that come with a weight."""

    suffix: str
    """In place of the weight's `weight`."""
    dims: int = 2
    dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, weight_name: str, name: str, tensor: Tensor) -> Slot:
        return cls(
            name.removeprefix(weight_name.removesuffix("weight")), tensor.dim(), tensor.dtype
        )

    def entry(self, weight_name: str, value: Tensor) -> dict[str, Tensor]:
        """`value` has two dimensions. It stays FP32 where the slot's type would round it."""
        narrowed = exactly_in(value, self.dtype)
        value = value if narrowed is None else narrowed
        if self.dims == 4:  # ModelOpt's
            value = value[:, None, :, None]
        elif self.dims < 2 and value.shape[1] == 1:
            value = value.reshape([-1] * self.dims)
        return {
            weight_name.removesuffix("weight") + self.suffix: value.to(
                "cpu", copy=True
            ).contiguous()
        }


class Form(NamedTuple):
    settings: dict[str, Any]
    """The `quantization_config`."""
    scale: Slot
    input_scale: Slot | None = None
    modelopt_file: dict[str, Any] | None = None
    """What ModelOpt's own file of settings holds."""


class Stored(NamedTuple):
    """An FP8 weight, with what its checkpoint says of it."""

    data: Tensor
    scale: Tensor
    block: Block
    input_scales: Tensor | None = None
    """The static scale of each of its parts' inputs."""
    form: Form | None = None


def usual_form(block: Block, pow2_scales: bool, is_static: bool) -> Form:
    """For weights that come from no checkpoint: one that transformers and the servers both load."""
    if block not in (PER_ROW, PER_TENSOR):
        is_mx = pow2_scales and block == (1, NARROW_BLOCK)
        settings: dict[str, Any] = {"quant_method": "mxfp8" if is_mx else "fp8", "fmt": "e4m3"}
        settings |= {"activation_scheme": "dynamic", "weight_block_size": list(block)}
        settings |= {"scale_fmt": "ue8m0"} if pow2_scales else {}
        return Form(settings, Slot("weight_scale_inv", 2, torch.uint8 if is_mx else torch.float32))
    weights = {"strategy": "channel" if block == PER_ROW else "tensor", "dynamic": False}
    # vLLM's experts need both operands to be scaled alike.
    is_by_token = block == PER_ROW and not is_static
    inputs = {"strategy": "token" if is_by_token else "tensor", "dynamic": not is_static}
    group = {
        "targets": ["Linear"],
        "weights": _FLOAT8 | weights,
        "input_activations": _FLOAT8 | inputs,
    }
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    settings |= {"quantization_status": "compressed", "config_groups": {"group_0": group}}
    scale = Slot("weight_scale", 2 if block == PER_ROW else 1)
    return Form(settings, scale, Slot("input_scale", 1) if is_static else None)


def with_float_layers(form: Form, names: list[str]) -> Form:
    """Its lists of the layers that are not FP8 have `names` too."""
    settings, modelopt_file = copy.deepcopy((form.settings, form.modelopt_file))
    has_ignore = settings.get("quant_method") in ("compressed-tensors", "modelopt")
    lists = [(settings, "ignore" if has_ignore else "modules_to_not_convert")] if settings else []
    lists += [(settings, key) for key in ("ignored_layers", "exclude_modules") if key in settings]
    if modelopt_file:
        lists.append((modelopt_file.setdefault("quantization", {}), "exclude_modules"))
    for holder, key in lists if names else ():
        holder[key] = list(dict.fromkeys([*(holder.get(key) or ()), *names]))
    return form._replace(settings=settings, modelopt_file=modelopt_file)
