"""A module with quantised weights: how it holds, moves, saves and loads them."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.activity import warn_once
from dg_aot.checkpoints.scales import exactly_in, find_scale, fitted_scale, in_type, read_scale
from dg_aot.checkpoints.spelling import is_float
from dg_aot.checkpoints.stored import aligned
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import E8M0_TYPES, FLOAT_TYPES, FP8
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.formats import NARROW_BLOCK, PER_ROW, PER_TENSOR, WEIGHT_BLOCK, Block, scale_shape
from dg_aot.nn.encoded import Encoded
from dg_aot.nn.recipe import Recipe, bits
from dg_aot.nn.state import entries, gathered, keys_of, plain, widen_state
from dg_aot.nn.trainable import is_distributed
from dg_aot.nn.weight import Shard, Weight, frozen

Device = torch.device | str | int | None
Write = tuple[int, Any, Tensor]
"""0 for a weight's codes or 1 for its scales, an index into those, and what goes there."""


def check_size(name: str, value: object, multiple: int = 1) -> int:
    size = checks.integer(name, value)
    if size < 1 or size % multiple:
        raise InputValueError(f"{name} is {size}, but must be a positive multiple of {multiple}")
    return size


def _written(own: Weight, writes: list[Write], assigns: bool = False) -> Weight:
    """`own`, or with `assigns` a new weight that takes whole tensors as they are."""
    tensors = [own.codes, own.scales]
    for at, old in enumerate(tensors) if assigns else ():
        new = torch.zeros_like(bits(old), device=writes[0][2].device).view(old.dtype)
        tensors[at] = new if old.is_meta else new.copy_(old)
    for at, index, value in writes:
        if assigns and index is ...:
            tensors[at] = aligned(value)
        else:
            tensors[at][index].copy_(value)
    return Weight(tensors[0], tensors[1], own.recipe, own.notes) if assigns else own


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

    @property
    def _hf_hook(self) -> Any:
        return vars(self).get("_hf_hook") or super().__getattr__("_hf_hook")

    @_hf_hook.setter
    def _hf_hook(self, value: Any) -> None:
        """accelerate offloads the state dict, and would bring back the codes without the scales."""
        vars(self)["_hf_hook"] = value
        for hook in (x for x in getattr(value, "hooks", [value]) if getattr(x, "offload", False)):
            stored = hook.weights_map = ChainMap({}, hook.weights_map)
            for key, own in self.quantized_weights().items():
                if len(state := {at: stored[at] for at in keys_of(key) if at in stored}) > 1:
                    codes, scales = (aligned(x) for *_, x in self._writes(state, key, own, []))
                    stored[key] = Weight(codes, scales, own.recipe, replace(own.notes))

    @_hf_hook.deleter
    def _hf_hook(self) -> None:
        del vars(self)["_hf_hook"]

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
            where = "where its weight is replaced or parametrised, as by an adapter on experts"
            warn_once("float layer", f"{type(self).__name__} runs in float {where}")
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
            if (result := fn(given := bits(tensor))) is given:
                return tensor
            is_kept = result.dtype == given.dtype
            if given.is_meta:  # a write of a part keeps the rest of its block, which must be finite
                result.zero_()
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
        has_floats = getattr(data, "dtype", None) in FLOAT_TYPES
        if has_floats and scale_key:
            raise InputTypeError(
                f"{key} has dtype {data.dtype} and comes with {scale_key}, which may or may not "
                f"have been applied; pass it as {FP8}, or its true values without the scale"
            )
        if data is not None and (has_floats or not recipe.format):
            checks.tensor(key, data, (FP8, *FLOAT_TYPES))
            checks.shaped(key, data, recipe.float_shape if has_floats else recipe.shape)
        device = data.device if own.is_meta and data is not None else own.device
        if has_floats:
            floats = data.floats() if isinstance(data, Weight) else data.detach()
            data, scale = recipe.encoded(floats.to(device))
        elif recipe.format and (data is None) != (scale is None):
            raise InputValueError(f"{key} is {recipe.format}, and loads only with its scale")
        elif recipe.format and data is not None:
            tensors = data, scale, state.pop(keys_of(key)[2], None)
            data, scale = recipe.prepared(list(map(plain, tensors)), device)
            checks.shaped(str(scale_key), scale, (*recipe.shape[:-1], 1))
        if scale is not None and not recipe.format:
            name, by_row = scale_key or key, recipe.block == PER_TENSOR and own.scales.shape[-2] > 1
            scale = fitted_scale(name, scale, recipe.shape, recipe.block, by_row)
            scale = in_type(name, scale, own.scales.dtype).clone()
        missing += [keys_of(key)[at] for at, each in enumerate((data, scale)) if each is None]
        return [(at, ..., plain(t).detach()) for at, t in enumerate((data, scale)) if t is not None]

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
                getattr(self, name).notes.name = own.notes.name

    def _load_shard(self, state: dict[str, Any], key: str, own: Any, missing: list[str]) -> None:
        """Each rank quantises the whole weight and keeps its rows. Equal values keep their bits."""
        shard = own.to_local()
        if not isinstance(shard, Encoded) or not isinstance(shard := shard.root(), Shard):
            return
        given = state[key] = gathered(state[key])
        shard.notes.incoming = None
        if not (is_float(given) and torch.equal(old := gathered(own), given.to(old))):
            whole = Weight(shard.recipe.zeros(shard.device)[0], shard.scales.clone(), shard.recipe)
            shard.fill(_written(whole, self._writes(state, key, whole, missing)))
        state[key] = own

    def _take_input_scales(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        raise NotImplementedError

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if any(each.notes.first_row is not None for each in self.quantized_weights().values()):
            super()._load_from_state_dict({}, prefix, {}, False, [], [], [])  # FSDP2 reshards
        if self.follows_states:
            self._follow(state, prefix)
        inputs = self._take_input_scales(state, prefix) if self.block[1] is None else {}
        metadata, _, missing, *_ = rest
        weights = self.quantized_weights()
        # Nothing is written until all of the layer's entries have been checked.
        plans = {n: self._writes(state, prefix + n, own, missing) for n, own in weights.items()}
        for name, writes in plans.items():
            assigns = bool(writes and metadata.get("assign_to_params_buffers"))
            state[prefix + name] = _written(weights[name], writes, assigns)
        for name, own in self._parameters.items():
            if is_distributed(own) and not own.is_meta and prefix + name in state:
                self._load_shard(state, prefix + name, own, missing)
        widen_state(self, state, prefix)
        if "weight" in inputs and self.input_scale is not None:
            state[f"{prefix}input_scale"] = self.input_scale
        super()._load_from_state_dict(state, prefix, *rest)
        for name, scales in inputs.items():
            self.set_input_scales(name, scales)
