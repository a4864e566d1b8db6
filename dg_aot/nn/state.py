"""A weight in a state dict: FP8 values and their scales, as in a checkpoint."""

from __future__ import annotations

import re
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from dg_aot.activity import warn_once
from dg_aot.checkpoints.layout import turn_of
from dg_aot.checkpoints.scales import find_scale, spelled
from dg_aot.checkpoints.spelling import GLOBAL_SCALE, is_float, names_of, read_weight
from dg_aot.checkpoints.stored import Stored
from dg_aot.dispatch.operands import FP8
from dg_aot.errors import InputValueError, UnsupportedError
from dg_aot.nn.trainable import is_distributed
from dg_aot.nn.weight import Weight

_COPIES = ("copy_", "_foreach_copy_", "__setitem__")
_COLLECTIVES = "torch.distributed.distributed_c10d"
_CODE_OF_16 = 0x58
_WRITES = re.compile(
    r"(?!requires_grad_|detach_|share_memory_).*[^_]_|__setitem__|__i(add|sub|mul|\w*div|pow|mod)__"
)


class Entry(Tensor):
    """A weight's codes. A plain tensor would take floats by a cast, with no scale."""

    weight: Weight
    is_whole: bool
    copies: list[Tensor]
    """All entries of a prepared weight, whose own memory has another layout."""

    @classmethod
    def of(cls, tensor: Tensor, weight: Weight, is_whole: bool, copies: list[Tensor]) -> Entry:
        entry = tensor.as_subclass(cls)
        entry.weight, entry.is_whole, entry.copies = weight, is_whole, copies
        return entry

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        writes = _WRITES.fullmatch(name) or (name == "__set__" and isinstance(args[1], Tensor))
        written = [args[:1] or kwargs.get("tensor")] if writes else kwargs.get("out")
        with torch._C.DisableTorchFunctionSubclass():
            targets = [each for each in tree_leaves(written) if isinstance(each, Entry)]
            if name == "copy_" and (targets or is_float(args[0])):
                source = args[1].weight if getattr(args[1], "is_whole", False) else args[1]
                if not targets:
                    return func(args[0], source, *args[2:], **kwargs)
                if (into := targets[0]).is_whole and is_float(source):
                    into.weight.copy_(source.detach())
                    for old, new in zip(into.copies, _copies(into.weight), strict=True):
                        old.copy_(new)
                    return into
            for target in targets:
                sources = tree_leaves(args[2:] if name == "__setitem__" else args[1:2])
                kinds = {getattr(each, "dtype", None) for each in sources}
                is_codes = name in _COPIES and kinds == {target.dtype}
                if not is_codes or (target.is_whole and name == "copy_" and _is_cast(args[1])):
                    raise InputValueError(  # `*=` would swallow a TypeError
                        f"this state dict holds the codes of {target.weight.notes.name}, where "
                        f"{name} would be lost or misread; copy_ a whole float weight, write to "
                        "the parameter, or call load_state_dict"
                    )
            result = func(*args, **kwargs)
            if getattr(func, "__module__", None) == _COLLECTIVES:
                targets = [x for x in tree_leaves((args, kwargs)) if getattr(x, "copies", None)]
                if targets and hasattr(result, "wait"):
                    result.wait()
            for own, copies in ((each.weight, each.copies) for each in targets if each.copies):
                own.copy_(Weight(*own.recipe.prepared(copies, own.device), own.recipe))
            if not args or not isinstance(first := args[0], Entry) or first.is_meta:
                return result

            def guarded(each: Tensor) -> Tensor:
                is_view = each.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
                if type(each) is not Tensor or each.dtype != first.dtype or not is_view:
                    return each
                is_same = (each.shape, each.stride()) == (first.shape, first.stride())
                return Entry.of(each, first.weight, first.is_whole and is_same, first.copies)

            return result if name == "as_subclass" else tree_map_only(Tensor, guarded, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _is_cast(values: Tensor) -> bool:
    """Whether floats were cast to FP8 with no scale. Quantised ones reach the top of its range."""
    is_fp8 = values.dtype == FP8 and not values.is_meta
    return is_fp8 and 0 < int((values.view(torch.uint8) & 0x7F).max()) < _CODE_OF_16


def plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, Entry) else tensor


def gathered(tensor: Any) -> Tensor:
    """All of a tensor. Every rank must call this for a sharded one."""
    if is_distributed(tensor):
        tensor = tensor.to(tensor.device_mesh.device_type, copy=True).full_tensor()
    return plain(tensor)


def entries(key: str, weight: Weight) -> dict[str, Tensor]:
    if _is_saved_as_float():
        return {key: weight.floats().cpu()}
    copies = _copies(weight := weight.twin())
    tensors = zip(keys_of(key), copies or [weight.codes.detach()], strict=False)
    guarded = {name: Entry.of(each, weight, name == key, copies) for name, each in tensors}
    return {**guarded} if copies else {**guarded, f"{key}_scale_inv": weight.scales.detach()}


def keys_of(key: str) -> tuple[str, ...]:
    return key, f"{key}_scale_inv", spelled(GLOBAL_SCALE, key)


def _copies(weight: Weight) -> list[Tensor]:
    if not weight.recipe.format or weight.is_meta:
        return []
    stored = Stored.unpacked(weight.dg_aot_operand(weight.scales))  # type: ignore[arg-type]
    codes = stored.data.view(torch.int32) if stored.format == "int4" else stored.data
    return [each for each in (codes, stored.scale, stored.global_scale) if each is not None]


def saving_call() -> dict[str, Any]:
    """The arguments of the `save_pretrained` that is running, which its hooks are not given."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        is_named = frame.f_code.co_name == "save_pretrained"
        if is_named and isinstance(frame.f_locals.get("self"), nn.Module):
            return dict(frame.f_locals)
    return {}


def _is_saved_as_float() -> bool:
    """Whether a model that `convert` never saw is saving itself, and would load the bare codes."""
    model = saving_call().get("self")
    if model is None or getattr(model, "peft_config", None):
        return False
    if getattr(getattr(model, "hf_quantizer", None), "is_dg_aots", False):
        return False
    fix = "to save FP8 in transformers, first pass the whole model to convert"
    if getattr(getattr(model, "config", None), "quantization_config", None):
        raise UnsupportedError(f"the quantization_config does not describe these layers; {fix}")
    warn_once("saved as float", f"{type(model).__name__} is saved dequantised; {fix}")
    return True


def widen_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets a float layer load from a model in which it was converted.

    torch would cast the FP8 values to the layer's type, without their scales.
    """
    for name, weight in module.named_parameters(recurse=False):
        given, turn = state.get(key := prefix + name), turn_of(module, name)
        if isinstance(weight, Weight) or not isinstance(given, Tensor) or is_float(given):
            continue
        if is_float(weight) and find_scale(key, state):
            names = names_of(key, state).items()
            part = {each: gathered(state.pop(own)).to(given.device) for each, own in names}
            stored, _ = read_weight({key: part}, turn.straight(weight).shape)
            state[key] = turn.turned(stored.floats(weight.dtype))
            if is_distributed(weight):
                whole = state[key], weight.device_mesh, weight.placements  # type: ignore[attr-defined]
                state[key] = torch.distributed.tensor.distribute_tensor(*whole, src_data_rank=None)
