"""A module with quantised weights: how it holds, moves, saves and loads them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.activity import warn_once
from dg_aot.checkpoints.scales import (
    exactly_in,
    find_scale,
    fitted_scale,
    in_type,
    read_scale,
    spelled,
)
from dg_aot.checkpoints.spelling import GLOBAL_SCALE
from dg_aot.checkpoints.stored import Stored, aligned
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import E8M0_TYPES, FLOAT_TYPES, FP8
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.formats import NARROW_BLOCK, PER_ROW, PER_TENSOR, WEIGHT_BLOCK, Block, scale_shape
from dg_aot.nn.recipe import Recipe, bits
from dg_aot.nn.state import entries, plain, widen_state
from dg_aot.nn.weight import Weight, frozen
from dg_aot.weights.pieces import CODECS

Device = torch.device | str | int | None
Write = tuple[int, Any, Tensor]
"""0 for a weight's codes or 1 for its scales, an index into those, and what goes there."""


def check_size(name: str, value: object, multiple: int = 1) -> int:
    size = checks.integer(name, value)
    if size < 1 or size % multiple:
        raise InputValueError(f"{name} is {size}, but must be a positive multiple of {multiple}")
    return size


class QuantizedModule(nn.Module):
    """Each of `weight_names` is a `Weight`, whose scales are also `<name>_scale_inv`.

    Despite its name, which is that of DeepSeek-V3's checkpoints, the scale multiplies. It is FP32,
    or E8M0 for 1×32 blocks with `pow2_scales`, where FP32 would add a tenth to the weights' bytes.
    """

    _parameters: dict[str, Any]
    weight_names: tuple[str, ...]
    pow2_scales: bool
    block: Block
    format: str | None
    input_scales: Mapping[str, Tensor] = {}
    """The static scales of experts' inputs. `moe` has no use for them, but saving has."""
    follows_states = False
    """Whether `convert` picked the block, so that a state dict may bring another."""
    former: Any = None
    """The float layer that this one replaced, without its weights. It is no submodule."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.endswith("_scale_inv"):
                return getattr(self, name.removesuffix("_scale_inv")).scales
            if self.former is None or name.startswith("_") or name in self.former._parameters:
                raise
            return getattr(self.former, name)

    def set_weight(self, name: str, recipe: Recipe, codes: Tensor, scales: Tensor) -> None:
        self.block, self.pow2_scales, self.format = recipe.block, recipe.pow2_scales, recipe.format
        if self.block == PER_TENSOR and name == "gate_up_proj":  # so each part can have its own
            scales = scales.expand(scale_shape(recipe.shape, PER_ROW))
        elif self.block == (1, NARROW_BLOCK) and self.pow2_scales and not self.format:
            narrowed = exactly_in(scales, E8M0_TYPES[0])
            scales = scales if narrowed is None else narrowed
        codes, scales = aligned(plain(codes)), scales.detach().contiguous()
        setattr(self, name, frozen(Weight(codes, scales, recipe)))

    def set_input_scales(self, name: str, scales: Tensor) -> None:
        self.input_scales = {**self.input_scales, name: scales.detach().float().cpu()}

    def quantized_weights(self) -> dict[str, Weight]:
        """Other code may have put floats in a weight's place, or sharded it."""
        return {name: each for name, each in self._parameters.items() if type(each) is Weight}

    def float_forward(self, *inputs: Tensor) -> Tensor | None:
        """What the former layer gives with this one's tensors, where those are floats."""
        tensors = {name: getattr(self, name) for name in (*self.weight_names, *self._parameters)}
        if any(getattr(each, "dtype", None) == FP8 for each in tensors.values()):
            raise InputTypeError("a weight was replaced by bare FP8 values; use load_state_dict")
        if not torch.compiler.is_compiling():
            warn_once(
                "float layer",
                f"{type(self).__name__} runs in float where its weight is replaced or "
                "parametrised, as by an adapter on experts",
            )
        if self.former is None:
            return None
        vars(layer := copy.copy(self.former)).update(tensors)
        return layer.forward(*inputs)  # type: ignore[no-any-return]

    def _recipe_repr(self) -> str:
        block = "" if self.block == WEIGHT_BLOCK else f", block={self.block}"
        kind = f", format={self.format!r}" if self.format else block
        return f"pow2_scales={self.pow2_scales}{kind}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Casts such as `.half()` change the type that a weight reports, and none of its bits."""

        def moved(tensor: Any) -> Any:
            result = fn(given := bits(tensor))
            if result is given:
                return tensor
            is_kept = result.dtype == given.dtype
            return result.view(tensor.dtype) if is_kept else tensor.to(result.device)

        def keeping_bits(tensor: Any) -> Any:
            if type(tensor) is not Weight:
                return (moved if tensor is self._parameters.get("input_scale") else fn)(tensor)
            dtype = fn(tensor.codes.new_empty(0, dtype=tensor.dtype)).dtype
            codes, recipe = moved(tensor.codes), tensor.recipe._replace(dtype=dtype)
            notes = tensor.notes if codes is tensor.codes else replace(tensor.notes)
            return Weight(codes, moved(tensor.scales), recipe, notes)

        # torch would swap the tensors, which fails for one that torch.compile has seen.
        weights = self.quantized_weights()
        self._parameters.update(dict.fromkeys(weights))
        try:
            super()._apply(keeping_bits, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(weights)
        for name, weight in weights.items():
            if (new := keeping_bits(weight)).device.type == weight.device.type:
                weight.data = new
            else:
                setattr(self, name, frozen(new))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Any] = {}
        super()._save_to_state_dict(own, prefix, keep_vars)
        for key, value in own.items():
            is_flattened = type(value) is Weight and not keep_vars
            destination.update(entries(key, value) if is_flattened else {key: value})

    def _writes(self, state: Any, key: str, own: Weight, missing: list[str]) -> list[Write]:
        """Takes a weight's entries out of `state`, and checks them."""
        return self._entry_writes(state, key, own, own.recipe, missing)

    def _entry_writes(
        self, state: Any, key: str, own: Weight, recipe: Recipe, missing: list[str]
    ) -> list[Write]:
        """For all of `own`, or for a part of it that has `recipe`."""
        scale_key = find_scale(key, state)
        data, scale = state.pop(key, None), state.pop(scale_key, None)
        if isinstance(data, Weight) and data.recipe._replace(dtype=own.dtype) == recipe:
            return [(0, ..., data.codes), (1, ..., data.scales.expand_as(own.scales))]
        is_float = getattr(data, "dtype", None) in FLOAT_TYPES
        if is_float and scale_key:
            raise InputTypeError(
                f"{key} has dtype {data.dtype} and comes with {scale_key}, which may or may not "
                f"have been applied; pass it as {FP8}, or its true values without the scale"
            )
        if data is not None and (is_float or not recipe.format):
            checks.tensor(key, data, (FP8, *FLOAT_TYPES))
            checks.shaped(key, data, recipe.float_shape if is_float else recipe.shape)
        device = data.device if own.is_meta and data is not None else own.device
        if is_float:
            floats = data.floats() if isinstance(data, Weight) else data.detach()
            data, scale = recipe.encoded(floats.to(device))
        elif recipe.format and (data is None) != (scale is None):
            raise InputValueError(f"{key} is {recipe.format}, and loads only with its scale")
        elif recipe.format and data is not None:
            tensors = map(plain, (data, scale, state.pop(spelled(GLOBAL_SCALE, key), None)))
            data, scale = recipe.prepared(Stored.of(CODECS[recipe.format], *tensors), device)
            checks.shaped(str(scale_key), scale, (*recipe.shape[:-1], 1))
        if scale is not None and not recipe.format:
            name, by_row = scale_key or key, recipe.block == PER_TENSOR and own.scales.shape[-2] > 1
            scale = fitted_scale(name, scale, recipe.shape, recipe.block, by_row)
            scale = in_type(name, scale, own.scales.dtype)
        found = {key: data, f"{key}_scale_inv": scale}
        missing += [name for name, each in found.items() if each is None]
        return [
            (at, ..., plain(t).detach()) for at, t in enumerate(found.values()) if t is not None
        ]

    def _follow(self, state: Mapping[str, Any], prefix: str) -> None:
        weights = self.quantized_weights()
        for name, own in weights.items():
            data, found = state.get(prefix + name), find_scale(prefix + name, state)
            if not found or getattr(data, "dtype", None) != FP8 or data.shape != own.recipe.shape:  # type: ignore[union-attr]
                return
            block, _ = read_scale(found, state[found], own.recipe.shape, [self.block])
        if weights and not self.format and block != self.block:
            warn_once("block", f"layers take their state dict's block={block}, in new memory")
            for name, own in weights.items():
                recipe = own.recipe._replace(block=block)
                self.set_weight(name, recipe, *recipe.zeros(own.device))
                getattr(self, name).notes = own.notes

    def _take_input_scales(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        raise NotImplementedError

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.follows_states:
            self._follow(state, prefix)
        inputs = self._take_input_scales(state, prefix) if self.block[1] is None else {}
        metadata, _, missing, *_ = rest
        weights = self.quantized_weights()
        # Nothing is written until all of the layer's entries have been checked.
        plans = {
            name: self._writes(state, prefix + name, w, missing) for name, w in weights.items()
        }
        for name, writes in plans.items():
            own, tensors = weights[name], [weights[name].codes, weights[name].scales]
            assigns = bool(writes and metadata.get("assign_to_params_buffers"))
            for at, old in enumerate(tensors) if assigns else ():
                whole = [value for part, index, value in writes if part == at and index is ...]
                device = writes[0][2].device
                if whole:
                    tensors[at] = aligned(whole[0])
                elif old.is_meta:
                    tensors[at] = torch.zeros_like(bits(old), device=device).view(old.dtype)
                else:
                    tensors[at] = old.to(device, copy=True)
            for at, index, value in writes:
                if not (assigns and index is ...):
                    tensors[at][index].copy_(value)
            state[prefix + name] = (
                Weight(tensors[0], tensors[1], own.recipe, own.notes) if assigns else own
            )
        widen_state(self, state, prefix)
        if "weight" in inputs and self.input_scale is not None:
            state[f"{prefix}input_scale"] = self.input_scale
        super()._load_from_state_dict(state, prefix, *rest)
        for name, scales in inputs.items():
            self.set_input_scales(name, scales)
