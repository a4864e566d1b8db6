"""A quantised weight as a float tensor, and one rank's share of it under FSDP2."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from dg_aot.activity import warn_once
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.dispatch.operators import is_traced
from dg_aot.dispatch.weights import Weights
from dg_aot.errors import InputValueError, UnsupportedError
from dg_aot.nn.encoded import Encoded, View
from dg_aot.nn.recipe import Recipe, bits
from dg_aot.tables.models.layers import starred

_READS_TO_WARN = 3
_DATA: Any = Tensor.data


@dataclass
class Notes:
    """What all tensors in one weight's memory share. Traced programs do not depend on it."""

    name: str = "a quantised weight"
    reads: int = 0
    first_row: int = 0
    """Where a shard starts in the whole."""


class _NoAddress:
    """Code that looks for tied weights may compare it. Code that would read memory fails."""

    def __init__(self, weight: Weight) -> None:
        self._name, self._identity = weight.notes.name, weight.codes.data_ptr()

    def __hash__(self) -> int:
        return self._identity

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _NoAddress) and self._identity == other._identity

    def __index__(self, *_: object) -> int:
        raise UnsupportedError(
            f"{self._name} holds no floats, and so has no address; give the kernel "
            "weight.clone(), or name its layer in convert's `skip`"
        )

    __add__ = __radd__ = __sub__ = __and__ = __mod__ = __index__


def frozen(tensor: Tensor) -> Any:
    return nn.Parameter(tensor.detach(), requires_grad=False)


class Weight(Encoded):
    """Layers multiply by `codes` and `scales`. All other code finds the floats that they mean."""

    scales: Tensor
    recipe: Recipe
    notes: Notes

    def __new__(
        cls, codes: Any, scales: Any = None, recipe: Any = None, notes: Any = None, **_: Any
    ) -> Weight:
        if recipe is None:  # accelerate makes a moved parameter by calling the old one's class
            return frozen(codes)  # type: ignore[no-any-return]
        shape = recipe.float_shape if cls is Weight else (len(codes), *recipe.float_shape[1:])
        new = Tensor._make_wrapper_subclass(cls, shape, dtype=recipe.dtype, device=codes.device)
        new.codes, new.scales, new.recipe, new.notes = codes, scales, recipe, notes or Notes()
        return new

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scales"], tuple(self.recipe)

    @classmethod
    def __tensor_unflatten__(cls, inner: Any, context: Any, *_: Any) -> Weight:
        return cls(inner["codes"], inner["scales"], Recipe(*context))

    def dg_aot_operand(self, scale: Tensor) -> Weights:
        """What operations take for `(layer.weight, scale)`."""
        return self.recipe.operand(self.codes, scale)

    def twin(self, device: torch.device | None = None) -> Weight:
        if device is None:
            return type(self)(self.codes, self.scales, self.recipe, self.notes)
        codes, scales = (each.to(device, copy=True) for each in (self.codes, self.scales))
        return type(self)(codes, scales, self.recipe, replace(self.notes, reads=0))

    def read(self, span: slice, is_counted: bool = False) -> Tensor:
        if self.is_meta:
            return self.codes.new_empty(self.shape, dtype=self.dtype)[span]
        self.notes.reads += is_counted and not is_traced() and not span.start
        if self.notes.reads == _READS_TO_WARN:
            warn_once(
                f"read {starred(self.notes.name)}",  # once for all like layers
                f"{self.notes.name} is read again and again, and dequantised each time. That is "
                "right but slow: if every forward pass reads it, name its layer in `skip`",
            )
        return self.recipe.decoded(self.codes[span], self.scales[span])

    def write(self, span: slice, floats: Tensor) -> None:
        tensors = self.codes[span], self.scales[span], floats
        for matrix in zip(*tensors, strict=True) if self.dim() == 3 else [tensors]:
            if not self.is_meta:
                self.recipe.update(*matrix)
        increment_version(self.codes)

    def takes(self, target: Encoded, source: object) -> bool:
        if target is not self or type(source) is not Weight or source.is_meta:
            return False
        if source.recipe._replace(dtype=self.dtype) != self.recipe:
            return False
        if (source.scales.shape, source.scales.dtype) != (self.scales.shape, self.scales.dtype):
            return False
        if source.codes is not self.codes:
            self.codes.copy_(source.codes)
            self.scales.copy_(source.scales)
            increment_version(self.codes)
        return True

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Floats go into the weight's memory, and bring their type and device."""
        if type(value) is not type(self):
            checks.tensor("a quantised weight's data", value, (*FLOAT_TYPES, torch.float64))
            if value.shape != self.shape:
                raise InputValueError(
                    f"{self.notes.name} has shape {list(self.shape)}, and cannot take data of "
                    f"{list(value.shape)}; give the layer a new parameter"
                )
            moved = self.twin(None if value.device == self.device else value.device)
            moved.copy_(value.detach())
            recipe = self.recipe._replace(dtype=value.dtype)
            value = type(self)(moved.codes, moved.scales, recipe, moved.notes)
        _DATA.__set__(self, value)
        vars(self).update({key: vars(value)[key] for key in ("codes", "scales", "recipe", "notes")})

    def data_ptr(self) -> Any:
        return _NoAddress(self)

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        """FSDP2 makes its shard this way, and has no hook that would tell a subclass so."""
        caller = sys._getframe(1)
        caller = caller.f_back or caller if caller.f_code is View.new_zeros.__code__ else caller
        if caller.f_globals.get("__name__", "").startswith("torch.distributed.fsdp"):
            if isinstance(self, Shard):
                return self.twin()
            if (self.recipe.is_plain or self.dim() == 3) and size[0][1:] == self.shape[1:]:
                codes = self.codes.new_empty(size[0][0], *self.codes.shape[1:])
                return Shard(codes, self.scales, self.recipe, replace(self.notes))
        return super().new_zeros(*size, **options)

    def __repr__(self) -> str:  # type: ignore[override]
        kind = self.recipe.format or f"block={self.recipe.block}"
        return f"Weight({list(self.shape)}, {kind}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: Any) -> Any:
        new = self.twin(self.device)
        return nn.Parameter(new, self.requires_grad) if isinstance(self, nn.Parameter) else new

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Plain pickle cannot load FP8."""
        parts = [(bits(each).clone(), each.dtype) for each in (self.codes, self.scales)]
        is_parameter = isinstance(self, nn.Parameter)
        return _rebuilt, (type(self), parts, tuple(self.recipe), vars(self.notes), is_parameter)


class Shard(Weight):
    """A run of rows or experts. It has all the scales, since blocks may straddle ranks."""

    def _rows(self) -> slice:
        return slice(self.notes.first_row, self.notes.first_row + len(self))

    def read(self, span: slice, is_counted: bool = False) -> Tensor:
        codes = self.codes.new_empty(self.recipe.shape[0], *self.codes.shape[1:])
        count = len(codes[self._rows()])
        bits(codes).zero_()[self._rows()] = bits(self.codes)[:count]
        floats = self.codes.new_zeros(self.shape, dtype=self.dtype)
        floats[:count] = self.recipe.decoded(codes, self.scales)[self._rows()]
        return floats[span].clone()

    def write(self, span: slice, floats: Tensor) -> None:
        if not torch.equal(floats, self.read(span)):
            raise UnsupportedError(
                f"{self.notes.name} is sharded, and the ranks share its scales; write new values "
                "before fully_shard"
            )

    def takes(self, target: Encoded, source: object) -> bool:
        """FSDP2 fills a new shard from a chunk of the whole weight."""
        if not isinstance(source, Encoded) or source.root().scales is not self.scales:
            return False
        if type(whole := source.root()) is Weight:
            self.notes.first_row = int(source.storage_offset()) // math.prod(self.shape[1:])
            self.codes[: len(source)] = whole.codes[self._rows()]
        return True

    def fsdp_pre_all_gather(
        self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any
    ) -> Any:
        return (bits(self.codes),), self.scales

    def fsdp_post_all_gather(
        self, gathered: Any, scales: Any, dtype: Any, *, out: Any = None
    ) -> Any:
        if out is not None:  # its codes lie in the memory that was gathered into
            return None
        codes = gathered[0][: self.recipe.shape[0]].view(self.codes.dtype)
        return Weight(codes, scales, self.recipe._replace(dtype=dtype), self.notes), ()


def _rebuilt(kind: Any, parts: Any, recipe: Any, notes: Any, is_parameter: bool) -> Any:
    new = kind(*(each.view(dtype) for each, dtype in parts), Recipe(*recipe), Notes(**notes))
    return frozen(new) if is_parameter else new


torch.serialization.add_safe_globals([Weight, _rebuilt])
