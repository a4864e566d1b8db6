"""A quantised weight as a float tensor, and one rank's share of it under FSDP2."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from dg_aot.activity import warn_once
from dg_aot.checkpoints.stored import looks_unscaled
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.dispatch.operators import is_traced
from dg_aot.dispatch.weights import Weights
from dg_aot.errors import InputValueError, UnsupportedError
from dg_aot.nn.encoded import Encoded, View, within
from dg_aot.nn.recipe import Recipe, bits
from dg_aot.tables.models.layers import starred

_READS_TO_WARN = 3
_DATA: Any = Tensor.data


@dataclass
class Notes:
    """What all tensors in one weight's memory share. Traced programs do not depend on it."""

    name: str = "a quantised weight"
    reads: int = 0
    first_row: int | None = None
    """Where this rank's shard starts, if the weight is sharded."""
    incoming: Tensor | None = None
    """Floats that were copied into the shard, until all ranks quantise theirs together."""
    holders: WeakSet[_Holder] = field(default_factory=WeakSet, init=False)


class _Holder:
    """Lives as long as one tensor. torch cannot swap a tensor that has a weak reference itself."""


@dataclass(frozen=True)
class _NoAddress:
    """Code that looks for tied weights may compare it. Code that would read memory fails."""

    identity: int
    name: str = field(compare=False)

    def __bool__(self) -> bool:
        return False

    def __index__(self, *_: object) -> int:
        raise UnsupportedError(
            f"{self.name} holds no floats, and so has no address; give the kernel "
            "weight.clone(), or name its layer in convert's `skip`"
        )

    __add__ = __radd__ = __sub__ = __and__ = __mod__ = __index__


def frozen(tensor: Tensor) -> Any:
    return nn.Parameter(tensor.detach(), requires_grad=False)


class Weight(Encoded):
    """Layers multiply by `codes` and `scales`. All other code finds the floats that they mean."""

    def __new__(
        cls, codes: Any, scales: Any = None, recipe: Any = None, notes: Any = None, **_: Any
    ) -> Weight:
        if recipe is None:  # accelerate makes a moved parameter by calling the old one's class
            if not isinstance(codes, Encoded) and looks_unscaled(codes):
                raise InputValueError(
                    "a weight was given FP8 values without their scales; use load_state_dict, or "
                    "give accelerate state_dict=dict(model.named_parameters())"
                )
            return frozen(codes)  # type: ignore[no-any-return]
        shape = recipe.float_shape if cls is Weight else (len(codes), *recipe.float_shape[1:])
        new = Tensor._make_wrapper_subclass(cls, shape, dtype=recipe.dtype, device=codes.device)
        new.hold(codes, scales, recipe, notes or Notes())
        return new

    def hold(self, codes: Tensor, scales: Tensor, recipe: Recipe, notes: Notes) -> None:
        self.codes, self.scales, self.recipe, self.notes = codes, scales, recipe, notes
        self.holder = _Holder()
        notes.holders.add(self.holder)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scales"], tuple(self.recipe)

    @classmethod
    def __tensor_unflatten__(cls, inner: Any, context: Any, *_: Any) -> Weight:
        return cls(inner["codes"], inner["scales"], Recipe(*context))

    def dg_aot_operand(self, scale: Tensor) -> Weights:
        """What operations take for `(layer.weight, scale)`."""
        return self.recipe.operand(self.codes, scale)

    def twin(self, device: torch.device | None = None) -> Weight:
        """A new root in the same memory, or a copy on a device."""
        if device is None:
            return type(self)(self.codes, self.scales, self.recipe, self.notes)
        codes, scales = (each.to(device, copy=True) for each in (self.codes, self.scales))
        return type(self)(codes, scales, self.recipe, replace(self.notes, reads=0))

    def read(self, span: slice, is_counted: bool = False) -> Tensor:
        """New, contiguous floats for these matrices of a stack, or for a lone matrix."""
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
        is_sharded = self.notes.first_row is not None
        if self.is_meta or (is_sharded and torch.equal(floats, self.read(span))):
            return
        if is_sharded:
            raise UnsupportedError(
                f"{self.notes.name} is sharded, and the ranks share its scales; write new values "
                "before fully_shard, or load them with load_state_dict"
            )
        tensors = self.codes[span], self.scales[span], floats
        for matrix in zip(*tensors, strict=True) if self.dim() == 3 else [tensors]:
            self.recipe.update(*matrix)
        increment_version(self.codes)

    def takes(self, target: Encoded, source: object) -> bool:
        """Whether `target.copy_(source)` is done, with no decoding in between."""
        if target is not self or type(source) is not Weight or source.is_meta:
            return False
        theirs = source.recipe._replace(dtype=self.dtype), source.scales.shape, source.scales.dtype
        is_sharded = self.notes.first_row is not None
        if is_sharded or theirs != (self.recipe, self.scales.shape, self.scales.dtype):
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
        """Floats bring their type and device. Other tensors in this memory keep their values."""
        if type(value) is not type(self):
            checks.tensor("a quantised weight's data", value, (*FLOAT_TYPES, torch.float64))
            if value.shape != self.shape:
                raise InputValueError(
                    f"{self.notes.name} has shape {list(self.shape)}, and cannot take data of "
                    f"{list(value.shape)}; give the layer a new parameter"
                )
            is_alone = set(self.notes.holders) <= {self.holder}
            moved = self.twin(None if is_alone and value.device == self.device else value.device)
            moved.copy_(value.detach())
            recipe = self.recipe._replace(dtype=value.dtype)
            value = type(self)(moved.codes, moved.scales, recipe, moved.notes)
        _DATA.__set__(self, value)
        self.hold(value.codes, value.scales, value.recipe, value.notes)

    def data_ptr(self) -> Any:
        return _NoAddress(self.codes.data_ptr(), self.notes.name)

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        """FSDP2 makes its shard this way, and has no hook that would tell a subclass so."""
        caller = sys._getframe(1)
        caller = caller.f_back or caller if caller.f_code is View.new_zeros.__code__ else caller
        if caller.f_globals.get("__name__", "").startswith("torch.distributed.fsdp"):
            if isinstance(self, Shard):
                return self.twin()
            if (self.recipe.is_plain or self.dim() == 3) and size[0][1:] == self.shape[1:]:
                codes = self.codes.new_empty(size[0][0], *self.codes.shape[1:])
                return Shard(codes, self.scales, self.recipe, replace(self.notes, first_row=0))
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
        return _rebuilt, (parts, tuple(self.recipe), self.notes.name, is_parameter)


class Shard(Weight):
    """A run of rows or experts. It has all the scales, since blocks may straddle ranks."""

    __reduce_ex__ = Encoded.__reduce_ex__

    def _rows(self) -> slice:
        return slice(first := self.notes.first_row or 0, first + len(self))

    def read(self, span: slice, is_counted: bool = False) -> Tensor:
        if self.notes.incoming is not None:
            return self.notes.incoming[span].to(self.device, copy=True)
        codes = self.codes.new_empty(self.recipe.shape[0], *self.codes.shape[1:])
        count = len(codes[self._rows()])
        bits(codes).zero_()[self._rows()] = bits(self.codes)[:count]
        floats = self.codes.new_zeros(self.shape, dtype=self.dtype)
        floats[:count] = self.recipe.decoded(codes, self.scales)[self._rows()]
        return floats[span].clone()

    def fill(self, whole: Weight) -> None:
        codes = whole.codes[self._rows()]
        self.codes[: len(codes)] = codes
        self.scales.copy_(whole.scales)

    def takes(self, target: Encoded, source: Any) -> bool:
        """FSDP2 fills a new shard from a chunk of the whole, and a checkpoint from floats."""
        if isinstance(source, Encoded) and source.root().scales is self.scales:
            if type(source.root()) is Weight:
                self.notes.first_row = int(source.storage_offset()) // math.prod(self.shape[1:])
                self.fill(source.root())
            return True
        if self.is_meta or source.dtype not in FLOAT_TYPES:
            return False
        new = (old := self.read(slice(None))).clone()
        within(new, target).copy_(source)
        if not torch.equal(new, old):
            self.notes.incoming = new.cpu()
        return True

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, step: Any, layer: Any, policy: Any) -> Any:
        if self.notes.incoming is not None:
            raise UnsupportedError(
                f"{self.notes.name} has new values, which the ranks must quantise together; call "
                "model.load_state_dict(model.state_dict()) on each"
            )
        return (bits(self.codes),), self.scales

    def fsdp_post_all_gather(self, gathered: Any, scales: Any, dtype: Any, out: Any = None) -> Any:
        if out is not None:  # its codes lie in the memory that was gathered into
            out.scales = scales
            return None
        codes = gathered[0][: self.recipe.shape[0]].view(self.codes.dtype)
        return Weight(codes, scales, self.recipe._replace(dtype=dtype), self.notes), ()


def _rebuilt(parts: Any, recipe: Any, name: str, is_parameter: bool) -> Any:
    codes, scales = (each.view(dtype) for each, dtype in parts)
    new = Weight(codes, scales, Recipe(*recipe), Notes(name))
    return frozen(new) if is_parameter else new


torch.serialization.add_safe_globals([Weight, _rebuilt])
