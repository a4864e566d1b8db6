"""A mixture of experts' feed-forward, with scaled FP8 weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.formats import WEIGHT_BLOCK, Block
from dg_aot.matmul.problem import K_MULTIPLE, MAX_GROUPS
from dg_aot.nn.forms import Stored
from dg_aot.nn.gradients import FrozenExperts, wants_gradient
from dg_aot.nn.scales import find_input_scale, scale_names
from dg_aot.nn.weights import Device, QuantizedModule, check_size, frozen, quantized, refuse_cast
from dg_aot.ops.moe.op import moe
from dg_aot.sizes import ceil_div

# The projections of one expert in a DeepSeek-V3 checkpoint, by the weight that they stack into.
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class _Piece(NamedTuple):
    """One expert's projection or its scale, in a checkpoint that keeps them apart."""

    key: str
    found: str | None
    """Its name in the state dict, if it is there."""
    target: str
    place: tuple[int, slice]
    weight_shape: tuple[int, int]


class Experts(QuantizedModule):
    """For each token, the weighted sum of `down(act(gate(x)) * up(x))` over its experts: `moe`.

    It never waits for the GPU, so it can be captured in a graph. Its arguments and the names of
    its weights are those of transformers' experts. `block` is that of the weights.
    """

    weight_names = ("gate_up_proj", "down_proj")
    gate_up_proj: nn.Parameter
    gate_up_proj_scale_inv: nn.Parameter
    down_proj: nn.Parameter
    down_proj_scale_inv: nn.Parameter

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: Device = None,
        *,
        pow2_scales: bool = False,
        activation: str = "silu",
        limit: float | None = None,
        block: Block = WEIGHT_BLOCK,
    ) -> None:
        super().__init__(block, pow2_scales)
        checks.gate_with_gradient(activation, limit)
        self.activation, self.limit = activation, limit
        self.num_experts = check_size("num_experts", num_experts)
        if num_experts > MAX_GROUPS:
            raise InputValueError(f"num_experts is {num_experts}, but can be at most {MAX_GROUPS}")
        self.hidden_size = check_size("hidden_size", hidden_size, K_MULTIPLE)
        self.intermediate_size = check_size("intermediate_size", intermediate_size, K_MULTIPLE)
        self._add_weight("gate_up_proj", (num_experts, 2 * intermediate_size, hidden_size), device)
        self._add_weight("down_proj", (num_experts, hidden_size, intermediate_size), device)

    @classmethod
    def from_float(
        cls,
        gate_up_proj: Tensor,
        down_proj: Tensor,
        *,
        pow2_scales: bool = False,
        activation: str = "silu",
        limit: float | None = None,
        block: Block = WEIGHT_BLOCK,
    ) -> Experts:
        """Quantises `gate_up_proj[E, 2 I, H]`, gate first, and `down_proj[E, H, I]`."""
        gate_up, down = (
            quantized(weight, block, pow2_scales) for weight in (gate_up_proj, down_proj)
        )
        return cls._of(gate_up, down, pow2_scales=pow2_scales, activation=activation, limit=limit)

    @classmethod
    def _of(cls, gate_up: Stored, down: Stored, **options: Any) -> Experts:
        shape = down[0].shape
        if len(shape) != 3 or gate_up[0].shape != (shape[0], 2 * shape[2], shape[1]):
            raise InputValueError(
                f"gate_up_proj has shape {list(gate_up[0].shape)} and down_proj {list(shape)}, "
                "but they must be [E, 2 I, H] and [E, H, I]"
            )
        experts = cls(shape[0], shape[1], shape[2], "meta", block=gate_up.block, **options)
        experts._set_weight("gate_up_proj", gate_up)
        experts._set_weight("down_proj", down)
        return experts

    def _has_parts(self, name: str) -> bool:
        return len(_PARTS[name]) > 1

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes `[..., H]`, and each token's experts and their weights as `[..., top_k]`.

        An index outside `range(num_experts)` is another rank's expert, and adds nothing.
        """
        # `moe` would call the tokens x.
        checks.same_device(
            {
                "hidden_states": checks.tensor("hidden_states", hidden_states, FLOAT_TYPES),
                "the experts' weight": self.down_proj_scale_inv,
            }
        )
        gate_up = self.gate_up_proj, self.gate_up_proj_scale_inv
        down = self.down_proj, self.down_proj_scale_inv
        refuse_cast(down[0])
        if torch.is_grad_enabled() and wants_gradient(
            hidden_states, top_k_weights, *gate_up, *down
        ):
            operands = hidden_states, *gate_up, *down, top_k_index, top_k_weights
            options = self.activation, self.limit, self.pow2_scales
            return FrozenExperts.apply(*operands, *options)  # type: ignore[no-any-return, no-untyped-call]
        return moe(
            hidden_states,
            gate_up,
            down,
            top_k_index,
            top_k_weights,
            activation=self.activation,
            limit=self.limit,
            pow2_scales=self.pow2_scales,
        )

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """With `strict=False`, separate projections and their scales may come in several calls."""
        for name in _PARTS if strict else ():
            pieces = list(self._pieces(state_dict, "", name))
            floats = {
                scale_names(piece.key)[0]
                for piece in pieces
                if piece.found and piece.target == name and state_dict[piece.key].itemsize > 1
            }
            absent = [piece.key for piece in pieces if not piece.found and piece.key not in floats]
            if 0 < len(absent) < len(pieces):
                raise InputValueError(
                    f"the state dict needs {absent[0]}; pass strict=False to load a layer's "
                    "experts in several calls"
                )
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _, missing_keys, *_ = rest
        writes: defaultdict[str, list[tuple[Any, Tensor]]] = defaultdict(list)
        for name in _PARTS:
            for piece in list(self._pieces(state_dict, prefix, name)):
                if piece.found and piece.target == name:
                    self._quantize_entry(state_dict, piece.key, name)
                    if self.block[1] is None:  # `moe` scales each token by itself
                        state_dict.pop(find_input_scale(piece.key, state_dict) or "", None)
            pieces = list(self._pieces(state_dict, prefix, name))
            if any(piece.found for piece in pieces):
                missing_keys += [piece.key for piece in pieces if not piece.found]
                state_dict |= {prefix + p.target: getattr(self, p.target) for p in pieces[:2]}
            for piece in pieces:
                if piece.found:
                    tensor = self._checked(piece, state_dict.pop(piece.found), name)
                    writes[piece.target].append((piece.place, tensor.detach()))
        # Nothing is written until every piece has been checked.
        for target, tensors in writes.items():
            stack, device = getattr(self, target).detach(), tensors[0][1].device
            if metadata.get("assign_to_params_buffers"):
                blank = partial(torch.zeros, stack.shape, dtype=stack.dtype, device=device)
                stack = blank() if stack.is_meta else stack.to(device, copy=True)
                state_dict[prefix + target] = frozen(stack)
            for place, tensor in tensors:
                stack[place].copy_(tensor)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _pieces(self, state_dict: Mapping[str, Any], prefix: str, name: str) -> Iterator[_Piece]:
        parts, (count, height, width) = _PARTS[name], getattr(self, name).shape
        rows = height // len(parts)
        blocks = ceil_div(getattr(self, scale_names(name)[0]).shape[1], len(parts))
        for expert in range(count):
            for index, part in enumerate(parts):
                key = f"{prefix}{expert}.{part}.weight"
                for keys, target, size in (
                    ((key,), name, rows),
                    (scale_names(key), scale_names(name)[0], blocks),
                ):
                    found = next((k for k in keys if k in state_dict), None)
                    place = (expert, slice(index * size, (index + 1) * size))
                    yield _Piece(keys[0], found, target, place, (rows, width))

    def _checked(self, piece: _Piece, tensor: Tensor, name: str) -> Tensor:
        key, shape, side = piece.found or piece.key, piece.weight_shape, self.block[0] or 1
        if shape[0] % side and self._has_parts(name):
            raise InputValueError(
                f"{key} is for {shape[0]} rows, so its blocks do not line up with those of the "
                f"fused weight; separate projections need a multiple of {side}, so pass {name} "
                "stacked"
            )
        if piece.target != name:
            return self._fitted(key, tensor, name, shape)
        if tensor.shape != shape:
            raise InputValueError(f"{key} has shape {list(tensor.shape)}, but needs {list(shape)}")
        return tensor

    def extra_repr(self) -> str:
        sizes = f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}"
        gate = f"activation={self.activation!r}, limit={self.limit}"
        return f"num_experts={self.num_experts}, {sizes}, {gate}, {self._recipe_repr()}"
