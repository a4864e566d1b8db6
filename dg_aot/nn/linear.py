"""A linear layer with scaled FP8 weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES, FP8
from dg_aot.errors import Error, InputTypeError
from dg_aot.formats import WEIGHT_BLOCK, Block
from dg_aot.matmul.problem import K_MULTIPLE
from dg_aot.nn.forms import Stored
from dg_aot.nn.gradients import FrozenLinear, wants_gradient
from dg_aot.nn.scales import find_input_scale
from dg_aot.nn.weights import Device, QuantizedModule, check_size, frozen, quantized, refuse_cast
from dg_aot.ops.linear import op as linear_call


class Linear(QuantizedModule):
    """`x @ weight.T + bias` in `x`'s type, or autocast's. Each call quantises `x`.

    The weights start as zeros. `dtype` is that of the bias. `pow2_scales` is for models trained
    with such scales. `block` is that of the weights, and tells how `x` is quantised. With a scale
    for each row or for the tensor, a checkpoint may bring a static `input_scale`.
    """

    weight_names = ("weight",)
    weight: nn.Parameter
    weight_scale_inv: nn.Parameter
    bias: nn.Parameter | None
    input_scale: nn.Parameter | None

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
    ) -> None:
        super().__init__(block, pow2_scales)
        self.in_features = check_size("in_features", in_features, K_MULTIPLE)
        self.out_features = check_size("out_features", out_features)
        self._add_weight("weight", (out_features, in_features), device)
        zeros = frozen(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)
        self.register_parameter("input_scale", None)

    @classmethod
    def from_float(
        cls, linear: nn.Linear, *, pow2_scales: bool = False, block: Block = WEIGHT_BLOCK
    ) -> Linear:
        """Quantises a layer's weights on their device, and leaves the layer as it is."""
        if not isinstance(linear, nn.Linear):
            raise InputTypeError(f"linear is a {type(linear).__name__}, not a torch.nn.Linear")
        weight = quantized(linear.weight.detach(), block, pow2_scales)
        return cls._of(weight, linear.bias, pow2_scales).train(linear.training)

    @classmethod
    def _of(cls, weight: Stored, bias: Tensor | None, pow2_scales: bool) -> Linear:
        out_features, in_features = weight.data.shape
        layer = cls(
            in_features, out_features, False, "meta", pow2_scales=pow2_scales, block=weight.block
        )
        layer._set_weight("weight", weight)
        if weight.input_scales is not None:
            layer.input_scale = frozen(weight.input_scales.max().to(weight.data.device)[None])
        layer.bias = None if bias is None else frozen(bias.clone())
        return layer

    def forward(self, input: Tensor) -> Tensor:
        try:  # spares three calls of `__getattr__`, unless a wrapper has moved the parameters
            own: Any = self._parameters
            weight, scale, bias = own["weight"], own["weight_scale_inv"], own["bias"]
            static = own["input_scale"]
        except KeyError:
            weight, scale, bias = self.weight, self.weight_scale_inv, self.bias
            static = self.input_scale
        is_recorded = torch.is_grad_enabled() and wants_gradient(input, weight, scale, bias)
        run: Any = FrozenLinear.apply if is_recorded else linear_call.linear
        try:
            result: Tensor = run(input, weight, scale, bias, self.pow2_scales, static)
        except InputTypeError as error:
            refuse_cast(weight)
            if getattr(input, "dtype", None) != FP8:
                raise
            raise InputTypeError(
                f"the input has dtype {FP8}, as if it were cast to this layer's weight.dtype; cast "
                "it to a float type, or name the layer in convert's `skip`"
            ) from error
        return result

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        static = self.input_scale
        is_float = getattr(state_dict.get(f"{prefix}weight"), "dtype", None) in FLOAT_TYPES
        found = self.block[1] is None and find_input_scale(f"{prefix}weight", state_dict)
        if found:  # the parts of a fused layer share their input
            value = checks.tensor(found, state_dict.pop(found), FLOAT_TYPES)
            state_dict[f"{prefix}input_scale"] = value.detach().float().max()[None]
        elif static is not None and is_float:  # a trainer's update has none to bring
            state_dict[f"{prefix}input_scale"] = static
        if found and static is None:  # FSDP2 takes no parameter without a dimension
            self.input_scale = frozen(self.weight_scale_inv.new_ones(1))
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        except Error:
            self.input_scale = static
            raise

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self._recipe_repr()}"
