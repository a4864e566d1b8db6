"""A linear layer with quantised weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.checkpoints.scales import find_input_scale
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.errors import InputTypeError
from dg_aot.formats import WEIGHT_BLOCK, Block
from dg_aot.matmul.problem import K_MULTIPLE
from dg_aot.nn.autograd import FrozenLinear, project, refusing, wants_gradient
from dg_aot.nn.layer import Device, QuantizedModule, check_size
from dg_aot.nn.recipe import Recipe
from dg_aot.nn.weight import Weight, frozen
from dg_aot.ops.linear import op as linear_call


class Projection(QuantizedModule):
    """One weight and a bias, whichever class of layer they belong to."""

    weight_names = ("weight",)
    in_features: int
    weight: Any
    bias: Any
    input_scale: nn.Parameter | None

    def forward(self, input: Tensor) -> Tensor:
        try:  # spares three calls of `__getattr__`, unless a wrapper has moved the parameters
            own: Any = self._parameters
            weight, bias, static = own["weight"], own["bias"], own["input_scale"]
        except KeyError:
            weight, bias, static = self.weight, self.bias, self.input_scale
        if type(weight) is not Weight:
            result = self.float_forward(input)
            return nn.functional.linear(input, weight, bias) if result is None else result
        codes, scales, recipe = weight.codes, weight.scales, weight.recipe
        if torch.is_grad_enabled() and wants_gradient(input, weight, bias):
            operands = refusing(input, weight), codes, scales, bias, static, self.pow2_scales
            return FrozenLinear.apply(*operands, (recipe.format, self.in_features))  # type: ignore[no-any-return, no-untyped-call]
        if recipe.format:
            form = recipe.format, self.in_features
            return project(input, codes, scales, bias, self.pow2_scales, form)
        return linear_call.linear(input, codes, scales, bias, self.pow2_scales, static)

    def set_input_scales(self, name: str, scales: Tensor) -> None:
        """The parts of a fused layer share their input. FSDP2 needs a dimension."""
        scale = scales.detach().float().max()[None]
        if self.input_scale is None or self.input_scale.is_meta:
            self.input_scale = frozen(scale.to(self.weight.device))
        else:
            self.input_scale.data.copy_(scale)

    def _take_input_scales(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        if found := find_input_scale(f"{prefix}weight", state):
            return {"weight": checks.tensor(found, state.pop(found), FLOAT_TYPES)}
        is_float = getattr(state.get(f"{prefix}weight"), "dtype", None) in FLOAT_TYPES
        keeps = is_float and self.input_scale is not None  # a trainer's update has none to bring
        return {"weight": self.input_scale} if keeps else {}  # type: ignore[dict-item]


class Linear(Projection, nn.Linear):
    """`x @ weight.T + bias` in `x`'s type, or autocast's. Each call quantises `x`.

    The weights start as zeros, and report `dtype`. `pow2_scales` is for models trained with such
    scales. `block` is that of FP8 weights, and tells how `x` is quantised; `format` asks for
    `"mxfp4"` or `"mxfp8"` instead. With a scale for each row or for the tensor, a checkpoint may
    bring a static `input_scale`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        pow2_scales: bool = False,
        block: Block = WEIGHT_BLOCK,
        format: str | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features = check_size("in_features", in_features, K_MULTIPLE)
        self.out_features = check_size("out_features", out_features)
        recipe = Recipe.checked((out_features, in_features), dtype, block, pow2_scales, format)
        self.set_weight("weight", recipe, *recipe.zeros(device))
        zeros = frozen(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)
        self.register_parameter("input_scale", None)

    @classmethod
    def from_float(
        cls,
        linear: nn.Linear,
        *,
        pow2_scales: bool = False,
        block: Block = WEIGHT_BLOCK,
        format: str | None = None,
    ) -> Linear:
        """Quantises a layer's weights on their device, and leaves the layer as it is."""
        if not isinstance(linear, nn.Linear):
            raise InputTypeError(f"linear is a {type(linear).__name__}, not a torch.nn.Linear")
        floats = linear.weight.floats() if isinstance(linear.weight, Weight) else linear.weight
        layer = cls(floats.shape[1], floats.shape[0], False, "meta")
        recipe = Recipe.checked(floats.shape, floats.dtype, block, pow2_scales, format)
        layer.set_weight("weight", recipe, *recipe.encoded(floats.detach()))
        layer.bias = None if linear.bias is None else frozen(linear.bias.clone())
        return layer.train(linear.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._recipe_repr()}"
