"""A mixture of experts' feed-forward, with quantised weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.checkpoints.scales import find_input_scale, find_scale
from dg_aot.dispatch import checks
from dg_aot.dispatch.cpu import apply_gate
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.formats import WEIGHT_BLOCK, Block
from dg_aot.matmul.problem import K_MULTIPLE, MAX_GROUPS
from dg_aot.nn.autograd import FrozenExperts, mix, refusing, wants_gradient
from dg_aot.nn.layer import Device, QuantizedModule, Write, check_size
from dg_aot.nn.recipe import Recipe
from dg_aot.nn.weight import Weight, frozen
from dg_aot.sizes import ceil_div


class Experts(QuantizedModule):
    """For each token, the weighted sum of `down(act(gate(x)) * up(x))` over its experts: `moe`.

    It never waits for the GPU, so it can be captured in a graph. Its arguments and the names of
    its weights are those of transformers' experts. The options are those of `moe` and `Linear`.
    """

    gate_up_proj: Any
    down_proj: Any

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
        format: str | None = None,
        bias: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        gate = checks.gate(activation, limit)
        self.activation, self.limit = activation, limit
        self.num_experts = check_size("num_experts", num_experts)
        if num_experts > MAX_GROUPS:
            raise InputValueError(f"num_experts is {num_experts}, but can be at most {MAX_GROUPS}")
        self.hidden_size = check_size("hidden_size", hidden_size, K_MULTIPLE)
        self.intermediate_size = check_size("intermediate_size", intermediate_size, K_MULTIPLE)
        self.weight_names = ("gate_up_proj" if gate.has_gate else "up_proj", "down_proj")
        wide = gate.projections * intermediate_size
        sizes = (wide, hidden_size), (hidden_size, intermediate_size)
        for name, (n, k) in zip(self.weight_names, sizes, strict=True):
            recipe = Recipe.checked((num_experts, n, k), dtype, block, pow2_scales, format)
            self.set_weight(name, recipe, *recipe.zeros(device))
            zeros = torch.zeros(num_experts, n, device=device, dtype=dtype)
            self.register_parameter(f"{name}_bias", frozen(zeros) if bias else None)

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
        format: str | None = None,
    ) -> Experts:
        """Quantises `gate_up_proj[E, 2 I, H]`, gate first, and `down_proj[E, H, I]`."""
        stacks = {"gate_up_proj": gate_up_proj, "down_proj": down_proj}
        first, shape = (checks.tensor(*each, FLOAT_TYPES).shape for each in stacks.items())
        parts = checks.gate(activation, limit).projections
        if len(shape) != 3 or first != (shape[0], parts * shape[2], shape[1]):
            raise InputValueError(
                f"gate_up_proj has shape {list(first)} and down_proj {list(shape)}, "
                f"but they must be [E, {'2 I' if parts == 2 else 'I'}, H] and [E, H, I]"
            )
        experts = cls(shape[0], shape[1], shape[2], "meta", activation=activation, limit=limit)
        for name, floats in zip(experts.weight_names, stacks.values(), strict=True):
            recipe = Recipe.checked(floats.shape, floats.dtype, block, pow2_scales, format)
            floats = floats.floats() if isinstance(floats, Weight) else floats.detach()
            experts.set_weight(name, recipe, *recipe.encoded(floats))
        return experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes `[..., H]`, and each token's experts and their weights as `[..., top_k]`.

        An index outside `range(num_experts)` is another rank's expert, and adds nothing.
        """
        name, x = self.weight_names[0], checks.tensor("hidden_states", hidden_states, FLOAT_TYPES)
        first, second = getattr(self, name), self.down_proj
        biases = [getattr(self, f"{name}_bias"), self.down_proj_bias]
        if not (isinstance(first, Weight) and isinstance(second, Weight)):
            return self._in_float(x, top_k_index, top_k_weights)
        checks.same_device({"hidden_states": x, "the experts' weight": second.scales})
        if torch.is_grad_enabled():
            x = refusing(x, first, second, *biases)
        if biases[0] is not None and first.recipe.is_interleaved:
            biases[0] = biases[0].unflatten(1, (-1, 2)).mT.flatten(1)
        tensors = first.codes, first.scales, second.codes, second.scales, *biases
        sizes = self.hidden_size, self.intermediate_size
        options = self.activation, self.limit, self.pow2_scales, first.recipe.format, sizes
        if torch.is_grad_enabled() and wants_gradient(x, top_k_weights):
            return FrozenExperts.apply(x, top_k_weights, top_k_index, options, *tensors)  # type: ignore[no-any-return, no-untyped-call]
        return mix(x, top_k_weights, top_k_index, tensors, options)

    def _in_float(self, x: Tensor, index: Tensor, shares: Tensor) -> Tensor:
        """An adapter's small update would be lost in the rounding of its sum with the weights."""
        if (result := self.float_forward(x, index, shares)) is not None:
            return result
        stacks = [getattr(self, name).to(x.dtype).clone().unbind() for name in self.weight_names]
        biases = [getattr(self, f"{name}_bias") for name in self.weight_names]
        result, gate = torch.zeros_like(x), checks.gate(self.activation, self.limit)
        for expert, (first, second) in enumerate(zip(*stacks, strict=True)):
            *token, _ = chosen = (index == expert).nonzero(as_tuple=True)
            own = [bias if bias is None else bias[expert].to(x.dtype) for bias in biases]
            gated = apply_gate(nn.functional.linear(x[tuple(token)], first, own[0]), gate)
            rows = nn.functional.linear(gated.to(x.dtype), second, own[1]) * shares[chosen][:, None]
            result = result.index_put(tuple(token), rows.to(x.dtype), accumulate=True)
        return result

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """With `strict=False`, separate projections and their scales may come in several calls."""
        for name in self.weight_names if strict else ():
            keys = [key for key, _ in self._pieces(name)]
            codes = [key for key in keys if key in state_dict and state_dict[key].itemsize == 1]
            absent = [key for key in keys if key not in state_dict]
            absent += [f"{key}_scale_inv" for key in codes if not find_scale(key, state_dict)]
            if absent and absent != keys:
                raise InputValueError(
                    f"the state dict needs {absent[0]}; pass strict=False to load a layer's "
                    "experts in several calls"
                )
        return super().load_state_dict(state_dict, strict, assign)

    def _pieces(self, stack_key: str) -> list[tuple[str, tuple[int, int]]]:
        """A checkpoint's key for each expert's separate projections, with the expert and part."""
        name = stack_key.rpartition(".")[2]
        parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
        return [
            (f"{stack_key.removesuffix(name)}{expert}.{part}.weight", (expert, at))
            for expert in range(self.num_experts)
            for at, part in enumerate(parts)
        ]

    def _take_input_scales(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        """One for each stored matrix. They may come in several calls."""
        taken = {}
        for name in self.weight_names:
            keys = [key for key, _ in self._pieces(prefix + name)]
            scales = self.input_scales.get(name, torch.ones(1, device="cpu")).expand(len(keys))
            places: list[tuple[Any, str]] = [(..., prefix + name), *enumerate(keys)]
            for at, key in places:
                if found := find_input_scale(key, state):
                    taken[name] = scales = scales.clone()
                    scales[at] = checks.tensor(found, state.pop(found), FLOAT_TYPES).max().item()
        return taken

    def _writes(self, state: Any, key: str, own: Weight, missing: list[str]) -> list[Write]:
        pieces = self._pieces(key)
        found = [piece for piece, _ in pieces if piece in state or find_scale(piece, state)]
        if not found or self.format:
            return super()._writes(state, key, own, missing)
        (count, n, k), side, writes = own.recipe.shape, self.block[0] or 1, []
        parts = len(pieces) // count
        recipe = Recipe((n // parts, k), own.dtype, self.block, self.pow2_scales)
        if parts > 1 and n // parts % side:
            raise InputValueError(
                f"{found[0]} is for {n // parts} rows, so its blocks do not line up with those of "
                f"the fused weight; separate projections need a multiple of {side}, so pass {key} "
                "stacked"
            )
        sizes = n // parts, ceil_div(own.scales.shape[1], parts)
        for piece, (expert, part) in pieces:
            for at, _, value in self._entry_writes(state, piece, own, recipe, missing):
                rows = slice(part * sizes[at], (part + 1) * sizes[at])
                writes.append((at, (expert, rows), value))
        return writes

    def extra_repr(self) -> str:
        sizes = f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}"
        gate = f"activation={self.activation!r}, limit={self.limit}"
        return f"num_experts={self.num_experts}, {sizes}, {gate}, {self._recipe_repr()}"
