"""The names, types and shapes in which checkpoints hold a quantised weight: reading and writing."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot.checkpoints.scales import INPUT_SCALES, SCALES, exactly_in, read_scale, spelled
from dg_aot.checkpoints.stored import Stored, Turn
from dg_aot.dispatch.operands import E8M0_TYPES, FP8
from dg_aot.errors import InputValueError, UnsupportedError
from dg_aot.formats import PER_TENSOR, Block

VALUES = ("{name}_packed", "{name}_blocks", "{name}")
GLOBAL_SCALE, _GLOBAL_DIVISOR = "{stem}weight_scale_2", "{stem}weight_global_scale"
_ZERO_POINTS = ("{stem}weight_zero_point", "{stem}input_zero_point")
_NOT_APPLIED = ("{stem}weight_g_idx", "{stem}pre_quant_scale")
COMPANIONS = (
    *SCALES, *INPUT_SCALES, GLOBAL_SCALE, _GLOBAL_DIVISOR, *_ZERO_POINTS, *_NOT_APPLIED,
    "{stem}weight_shape", "{stem}input_global_scale",
)  # fmt: skip
_E2M1_TYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_SHORT_FLOATS = (torch.bfloat16, torch.float16)

Part = Mapping[str, Tensor]
"""The tensors of one stored matrix or stack, by the templates of their names."""


class Slot(NamedTuple):
    template: str
    dtype: torch.dtype
    shape: tuple[int, ...] | None = None


class Form(NamedTuple):
    """All that it takes to write a weight as it was read."""

    block: Block
    format: str | None
    data: Slot
    scale: Slot
    others: tuple[Part, ...] = ({},)
    """Each part's remaining tensors. They are small."""
    turn: Turn = Turn()


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def names_of(name: str, names: Container[str]) -> dict[str, str]:
    """Those of `names` that belong to a weight, by their templates."""
    found = {spelled(each, name): each for each in reversed((*VALUES, *COMPANIONS))}
    return {template: own for own, template in found.items() if own in names}


def quantized_in(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, str]]:
    """The quantised weights, under the names that their floats would have."""
    found = {}
    for name, tensor in tensors.items():
        if tensor.dim() > 1 and not is_float(tensor):
            own = names_of(plain := re.sub(r"_(packed|blocks)$", "", name), tensors)
            if tensor.is_floating_point() or own.keys() & SCALES:
                found[plain] = own
    scales = {own[each] for own in found.values() for each in own.keys() & SCALES}
    return {name: own for name, own in found.items() if name not in scales}


def read_weight(
    parts: Mapping[str, Part],
    shape: Sequence[int],
    likely: Iterable[object] = (),
    turn: Turn = Turn(),  # noqa: B008
) -> tuple[Stored, Form]:
    """The weight `[..., N, K]` whose rows these parts are. Raises for a format that dg_aot lacks.

    `turn` is how FP8 values lie. Values of 4 bits are never transposed.
    """
    read = [_read_part(name, part, shape[-1], likely, turn) for name, part in parts.items()]
    (first, form), each = read[0], [stored for stored, _ in read]
    is_stack = len(first.shape) > 2 and first.shape != tuple(shape)
    if is_stack or sum(math.prod(one.shape) for one in each) != math.prod(shape):
        raise InputValueError(f"{min(parts)} has another shape than the model's weight")
    if first.shape == tuple(shape):
        return first, form
    is_ragged = first.shape[-2] != shape[-2] and first.shape[-2] % (first.block[0] or 1)
    if is_ragged or len({(one.block, one.format, one.scale.dtype) for one in each}) > 1:
        raise InputValueError(f"{min(parts)}'s blocks do not line up with the fused weight's")
    if first.block == PER_TENSOR and first.shape[-2] != shape[-2]:
        each = [one._replace(scale=one.scale.expand(len(one.data), 1)) for one in each]

    def joined(field: str, *lead: int) -> Tensor | None:
        tensors = [getattr(one, field) for one in each]
        if any(tensor is None for tensor in tensors):
            return None
        return torch.unflatten(torch.cat(tensors), 0, (*lead, -1))

    fields = {field: joined(field, *shape[:-2]) for field in ("data", "scale", "global_scale")}
    stored = first._replace(**fields, input_scales=joined("input_scales"))  # type: ignore[arg-type]
    return stored, form._replace(others=tuple(own.others[0] for _, own in read))


def _read_part(
    name: str, part: Part, k: int, likely: Iterable[object], turn: Turn
) -> tuple[Stored, Form]:
    others = dict(part)
    of_data, of_scale = (next((t for t in own if t in part), "") for own in (VALUES, SCALES))
    data = others.pop(of_data).detach()
    described = f"{name} is stored as {_described(data)}"
    if not of_scale:
        raise InputValueError(f"{described} with no scales")
    scale = others.pop(of_scale).detach()
    for template, tensor in others.items():
        is_offset = template in _ZERO_POINTS and (tensor.itemsize == 4 or tensor.float().any())
        if is_offset or template in _NOT_APPLIED:
            raise InputValueError(f"{name} needs {spelled(template, name)}, which dg_aot lacks")
    slots = Slot(of_data, data.dtype, data.shape), Slot(of_scale, scale.dtype, scale.shape)
    if data.dtype == FP8:
        scale = scale.mT if turn.is_transposed and scale.dim() == data.dim() else scale
        data = data.mT if turn.is_transposed else data
        block, scale = read_scale(spelled(of_scale, name), scale, data.shape, likely)
        inputs = [others[each].float().max()[None] for each in INPUT_SCALES if each in others]
        static = inputs[0] if inputs and block[1] is None else None
        stored: Stored | None = Stored(data, scale, block, input_scales=static)
    else:
        turn = turn._replace(is_transposed=False)
        stored = _four_bit(data, scale, _global_scale(others), k)
    mixes_rows = turn.is_interleaved and stored and stored.block[0] not in (1, None)
    if stored is None or stored.shape[-1] != k or mixes_rows:
        raise InputValueError(
            f"{described}, with scales of {_described(part[of_scale])}, which is no format that "
            "dg_aot has"
        )
    form = Form(stored.block, stored.format, *slots, ({t: x.clone() for t, x in others.items()},))
    return stored.map(Turn(False, turn.is_interleaved).straight), form._replace(turn=turn)


def _four_bit(data: Tensor, scale: Tensor, factor: Tensor | None, k: int) -> Stored | None:
    values = data.view(torch.uint8)
    values = values.flatten(-2) if values.dim() > scale.dim() > 1 else values
    if values.shape[:-1] != scale.shape[:-1] or not scale.numel() or k % scale.shape[-1]:
        return None
    group, is_e2m1 = k // scale.shape[-1], data.dtype in _E2M1_TYPES
    if is_e2m1 and group == 16 and scale.dtype == FP8 and factor is not None:
        if factor.numel() not in (1, math.prod(values.shape[:-1])):
            return None
        factor = factor.reshape(*(values.shape[:-1] if factor.numel() > 1 else ()), 1)
        factor = factor.to(values.device).expand(*values.shape[:-1], 1)
        return Stored(values, scale, (1, group), "nvfp4", "float", factor)
    if is_e2m1 and group == 32 and scale.dtype in E8M0_TYPES and factor is None:
        return Stored(values, scale.view(torch.uint8), (1, group), "mxfp4", "float")
    if data.dtype == torch.int32 and group in (32, 64, 128) and scale.dtype in _SHORT_FLOATS:
        return Stored(values, scale, (1, group), "int4", "float")
    return None


def _global_scale(others: Part) -> Tensor | None:
    if _GLOBAL_DIVISOR in others:
        return 1 / others[_GLOBAL_DIVISOR].float()
    return others[GLOBAL_SCALE].float() if GLOBAL_SCALE in others else None


def _described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def tensors_of(weight: Stored, form: Form, names: Sequence[str]) -> dict[str, Tensor]:
    """A checkpoint's tensors for a weight, whose rows go to these names in equal shares."""
    count, inputs = len(names), weight.input_scales
    if len(form.others) not in (1, count) or (inputs is not None and len(inputs) not in (1, count)):
        raise UnsupportedError(f"{names[0]} is split otherwise than its scales are")
    tensors, weight = {}, weight.map(form.turn.turned)
    parts = [weight]
    if each := count // math.prod(weight.data.shape[:-2]):  # parts to a matrix, or 0 for a stack
        weight = weight.map(lambda t: t.repeat_interleave(each, -2) if t.shape[-2] < each else t)
        parts = list(weight.map(lambda t: t.reshape(count, -1, t.shape[-1])).matrices())
    for at, (name, part) in enumerate(zip(names, parts, strict=True)):
        data = part.data.contiguous().view(form.data.dtype)
        own = {form.data.template: data.reshape(form.data.shape or data.shape)}
        own[form.scale.template] = _fitted(name, part.scale, form.scale)
        for template, old in (others := form.others[at % len(form.others)]).items():
            slot, new, now = Slot(template, old.dtype, old.shape), None, part.global_scale
            if template in INPUT_SCALES and inputs is not None:
                new = inputs[at % len(inputs)].cpu()
                new = None if new == old.float().max() else new.expand(old.shape)
            elif template in (GLOBAL_SCALE, _GLOBAL_DIVISOR) and now is not None:
                is_same = now.unique().tolist() == _global_scale(others).unique().tolist()  # type: ignore[union-attr]
                new = None if is_same else now if template == GLOBAL_SCALE else 1 / now
            own[template] = old if new is None else _fitted(name, new, slot)
        for template, tensor in own.items():  # transformers would copy a view on its device
            is_whole = tensor.is_meta or (count == 1 and template == form.data.template)
            tensors[spelled(template, name)] = tensor if is_whole else tensor.to("cpu", copy=True)
    return tensors


def _fitted(name: str, value: Tensor, slot: Slot) -> Tensor:
    """It stays as wide as it is where the slot's type would round it."""
    if slot.shape is not None:
        alike = value.reshape(math.prod(slot.shape), -1)
        if alike.shape[1] > 1 and not bool((alike == alike[:, :1]).all()):
            raise UnsupportedError(f"{name} has several scales, but is stored with one")
        value = alike[:, 0].reshape(slot.shape)
    if value.itemsize == 1:
        return value.contiguous().view(slot.dtype)
    narrowed = value if value.dtype == slot.dtype else exactly_in(value.float(), slot.dtype)
    return (value if narrowed is None else narrowed).contiguous()
