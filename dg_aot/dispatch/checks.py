"""Checks that all operations share. Each error names the argument, what it is and what it needs."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from dg_aot.dispatch.operands import ADDRESSED_DEVICES as ADDRESSED_DEVICES
from dg_aot.dispatch.operands import (
    E8M0_TYPES,
    FLOAT_TYPES,
    Quantized,
    shape_of,
    span_bytes,
    strides_of,
)
from dg_aot.dispatch.operands import FP8 as FP8
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.formats import ACTIVATIONS, PLAIN_ACTIVATIONS, Gate
from dg_aot.kernel.operands import Strides
from dg_aot.matmul.problem import K_MULTIPLE
from dg_aot.weights.codec import TOKEN_TYPES

SCALE_TYPES = (torch.float32, *E8M0_TYPES)
INDEX_TYPES = (torch.int32, torch.int64)

_USUAL_GATES = {name: Gate(name, each.usual_limit) for name, each in ACTIVATIONS.items()}


def tensor(name: str, value: object, dtypes: Collection[torch.dtype], fix: str = "") -> Tensor:
    if not isinstance(value, Tensor):
        raise InputTypeError(f"{name} is a {type(value).__name__}, but must be a torch.Tensor")
    # torch.compile bars these two attributes in a backward pass. The operator checks when it runs.
    if not is_compiling() and (value.layout != torch.strided or value.is_nested):
        raise InputTypeError(f"{name} is a sparse or nested tensor, but must be a dense one")
    if value.dtype not in dtypes:
        raise InputTypeError(f"{name} has dtype {value.dtype}, but needs {_any_of(dtypes)}{fix}")
    return value


def shaped(name: str, value: Tensor, *shapes: Sequence[int | str]) -> Tensor:
    """Checks that the tensor has one of the shapes, in which a name stands for any size."""
    for shape in (shape for shape in shapes if len(shape) == value.dim()):
        if all(isinstance(a, str) or a == b for a, b in zip(shape, value.shape, strict=True)):
            return value
    needed = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
    raise InputValueError(f"{name} has shape {list(value.shape)}, but needs {needed}")


def dtype(name: str, value: object, dtypes: Collection[torch.dtype]) -> torch.dtype:
    if not isinstance(value, torch.dtype) or value not in dtypes:
        raise InputTypeError(f"{name} is {value!r}, but must be {_any_of(dtypes)}")
    return value


def out_dtype(
    out: Tensor | None, asked: object, accumulate: object, usual: torch.dtype = torch.bfloat16
) -> torch.dtype:
    if accumulate and out is None:
        raise InputValueError("accumulate=True adds to `out`, but none was given; pass out=")
    if asked is None:
        return usual if out is None else out.dtype
    result = dtype("out_dtype", asked, FLOAT_TYPES)
    if out is not None and out.dtype != result:
        raise InputValueError(
            f"out has dtype {out.dtype}, but out_dtype is {result}; pass only one"
        )
    return result


def integer(name: str, value: Any) -> int:
    """Returns an int. A tensor is refused, since reading it would wait for its device."""
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return value  # type: ignore[return-value]
    if isinstance(value, (bool, Tensor)) or not hasattr(value, "__index__"):
        raise InputTypeError(f"{name} is a {type(value).__name__}, but must be an int")
    return operator.index(value)


def pair(name: str, value: object) -> Quantized:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        length = f" of {len(value)}" if isinstance(value, (tuple, list)) else ""
        raise InputTypeError(
            f"{name} is a {type(value).__name__}{length}, but must be a (data, scale) pair, as "
            "dg_aot.quantize returns"
        )
    return Quantized(
        tensor(f"{name}.data", value[0], (FP8,), "; convert it with dg_aot.quantize"),
        tensor(f"{name}.scale", value[1], SCALE_TYPES, "; convert it with .float()"),
    )


def float_tokens(name: str, value: object) -> Tensor:
    if isinstance(value, (tuple, list)):
        raise InputTypeError(
            f"{name} is a {type(value).__name__}, but weights prepared with activations='float' "
            "take a plain tensor; pass BF16 or FP16 tokens, and do not quantise them"
        )
    fix = ", since the weights multiply them as they are; convert it with .bfloat16()"
    return tensor(name, value, TOKEN_TYPES, fix)


def result_dtype(x: Tensor) -> torch.dtype:
    """What a product of these tokens is rounded to, unless the caller says."""
    return torch.bfloat16 if x.dtype == FP8 else x.dtype


def gate(activation: object, limit: object, allowed: Collection[str] = ACTIVATIONS) -> Gate:
    if not isinstance(activation, str) or activation not in allowed:
        names = " or ".join(map(repr, allowed))
        why = ", since only those have a backward pass" * (str(activation) in ACTIVATIONS)
        raise InputValueError(f"activation is {activation!r}, but must be {names}{why}")
    if limit is None:
        return _USUAL_GATES[activation]
    if isinstance(limit, bool) or not isinstance(limit, (int, float)):
        raise InputTypeError(f"limit is a {type(limit).__name__}, but must be a float or None")
    if not limit > 0:
        raise InputValueError(f"limit is {limit}, but must be positive, or None")
    if limit != math.inf and not ACTIVATIONS[activation].has_gate:
        raise InputValueError(f"limit is {limit}, but {activation} has no gate to cap; pass None")
    return Gate(activation, float(limit))


def gate_with_gradient(activation: object, limit: object) -> Gate:
    return gate(activation, limit, PLAIN_ACTIVATIONS)


def same_device(tensors: dict[str, Tensor | None]) -> torch.device:
    (first, device), *others = ((n, t.device) for n, t in tensors.items() if t is not None)
    for name, other in others:
        if other != device:
            raise InputValueError(
                f"{name} is on {other}, but {first} is on {device}; move them to one device"
            )
    return device


def placed(operands: Mapping[str, Any], device: torch.device) -> None:
    """Checks that each operand, a tensor, a pair or None, has memory that a kernel can read."""
    for name, value in _tensors(operands) if device.type in ADDRESSED_DEVICES else ():
        if not (address := value.data_ptr()):
            raise no_memory(name, value)
        if (past := address % K_MULTIPLE) and (value.dtype == FP8 or name.endswith(".data")):
            raise InputValueError(
                f"{name} starts {past} bytes past a multiple of {K_MULTIPLE}, but must be "
                f"aligned to {K_MULTIPLE} bytes; call .clone()"
            )


def apart(out: Tensor, inputs: Mapping[str, Any], device: torch.device, own: str = "out") -> None:
    start = out.data_ptr()
    stop = start + span_bytes(out)
    for name, value in _tensors(inputs) if device.type in ADDRESSED_DEVICES else ():
        if (at := value.data_ptr()) < stop and start - span_bytes(value) < at:
            raise InputValueError(
                f"{own} overlaps {name} in memory, so it would be written while that is read; "
                f"give `{own}` memory of its own"
            )


def fp8_strides(name: str, data: Tensor, group_dims: int) -> Strides:
    strides = strides_of(data, group_dims)
    if strides is None:
        need = "its leading dimensions must merge into one"
    elif data.numel() and data.shape[-1] > 1 and strides.col != 1:
        need = "K must be innermost, with stride 1"
    elif data.numel() and (strides.group | strides.row) % K_MULTIPLE:
        need = f"rows and groups must be aligned to {K_MULTIPLE} bytes"
    else:
        return strides
    raise InputValueError(f"{name} has strides {data.stride()}, but {need}; call .contiguous()")


def out_strides(out: Tensor | None, shape: tuple[int, ...], group_dims: int) -> Strides:
    if out is None:
        return Strides(shape[-2] * shape[-1] if group_dims else 0, shape[-1], 1)
    if out.shape != shape:
        raise InputValueError(f"out has shape {list(out.shape)}, but needs {list(shape)}")
    strides = strides_of(out, group_dims)
    if strides is None:
        need = "its leading dimensions must merge into one"
    elif out.numel() and shape[-1] > 1 and strides.col != 1:
        need = "N must be innermost, with stride 1"
    elif out.numel() and _overlaps_itself(shape_of(out, group_dims), strides):
        need = "its rows must not overlap"
    else:
        return strides
    raise InputValueError(f"out has strides {out.stride()}, but {need}; pass a contiguous tensor")


def _overlaps_itself(shape: tuple[int, int, int], strides: Strides) -> bool:
    extent = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False


def _tensors(operands: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in operands.items():
        if isinstance(value, Tensor):
            yield name, value
        elif value is not None:
            yield from ((f"{name}.data", value[0]), (f"{name}.scale", value[1]))


def no_memory(name: str, value: Tensor) -> InputValueError:
    return InputValueError(
        f"{name} is a {type(value).__name__} with no memory of its own; pass a plain tensor, such "
        "as a DTensor's .to_local()"
    )


def _any_of(dtypes: Collection[torch.dtype]) -> str:
    return " or ".join(map(str, dtypes))
