"""Tensors that act as floats, though they hold none: a read decodes, and a write encodes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dg_aot.dispatch.operands import FP8
from dg_aot.errors import InputValueError, UnsupportedError

aten = torch.ops.aten


class Encoded(Tensor):
    """A root is a `Weight`, which holds the memory. A `View` has a root."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    codes: Tensor

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def root(self) -> Any:
        return self

    def floats(self) -> Tensor:
        return self.detach().clone()

    def tolist(self) -> Any:
        return self.floats().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.floats().numpy(force=force)
        array.flags.writeable = False  # a write would be lost
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.floats().__reduce_ex__(protocol)

    def _refuse_address(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError("a quantised weight holds no floats to share; clone it first")

    __dlpack__ = apply_ = _refuse_address

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        # In inference mode, operators such as `reshape` arrive whole.
        done = func.decompose(*args, **kwargs) if func.namespace == "aten" else NotImplemented
        if done is not NotImplemented:
            return done
        if args and isinstance(first := args[0], Encoded):
            root = first.root()
            if func.is_view:
                blank = within(torch.empty(root.shape, dtype=root.dtype, device="meta"), first)
                with torch.inference_mode(first.is_inference()):
                    parts = func(blank, *args[1:], **kwargs)
                    return tree_map_only(
                        Tensor, lambda part: _view(root, part, part is parts), parts
                    )
            if torch.Tag.inplace_view in func.tags:
                raise UnsupportedError(f"{name} would reshape a quantised weight; clone it first")
            if name.startswith("new_") or name.endswith("_like"):
                blank = root.codes.new_empty((), dtype=first.dtype).expand(first.shape)
                return func(blank, *args[1:], **kwargs)
            if func is aten._to_copy.default and kwargs.get("dtype") in (None, first.dtype):
                there = kwargs.get("device") or first.device
                if there != first.device and first.numel() == root.numel():
                    return _view(root.twin(there), first)
            if func is aten.copy_.default and root.takes(first, args[1]):
                return first
        return _on_floats(func, args, kwargs)


class View(Encoded):
    """Its sizes, strides and offset are into the floats that its root stands for."""

    whole: Encoded

    def __new__(cls, whole: Encoded, size: Any, stride: Any, offset: int, dtype: Any) -> View:
        view = Tensor._make_wrapper_subclass(
            cls, size, stride, offset, dtype=dtype, device=whole.device
        )
        view.whole = whole
        return view

    def root(self) -> Any:
        return self.whole

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["whole"], (self.storage_offset(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> View:
        return View(inner["whole"], size, stride, *context)

    def dg_aot_operand(self, scale: Tensor) -> Any:
        """As `Weight`'s, for a slice."""
        if not self.root().recipe.is_plain or self.dtype != self.whole.dtype:
            raise UnsupportedError("only plain FP8 weights can be sliced for an operand")
        codes = self.whole.codes
        offset = codes.storage_offset() + self.storage_offset()
        return codes.as_strided(self.shape, self.stride(), offset), scale

    def __getattr__(self, name: str) -> Any:
        """FSDP2 looks for its hooks on a view of the shard."""
        return getattr(self.whole, name) if "fsdp" in name else object.__getattribute__(self, name)

    def data_ptr(self) -> Any:
        return self.whole.data_ptr()

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """A copy. DTensor scatters such parts in a nested list, which torch reads by address."""
        return self.clone(memory_format=memory_format)

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        return self.whole.new_zeros(*size, **{"dtype": self.dtype, **options})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.floats())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.floats()


def _view(root: Any, like: Tensor, is_lone: bool = True) -> Encoded:
    """A split's parts are all of one kind, even where one is the whole."""
    if is_lone and (like.shape, like.dtype) == (root.shape, root.dtype) and like.is_contiguous():
        return root.twin()  # type: ignore[no-any-return]
    return View(root.twin(), like.shape, like.stride(), int(like.storage_offset()), like.dtype)


def within(floats: Tensor, view: Tensor, skipped_bytes: int = 0) -> Tensor:
    flat = floats.view(-1) if floats.dtype == view.dtype else floats.view(-1).view(view.dtype)
    offset = view.storage_offset() - skipped_bytes // view.itemsize
    return flat.as_strided(view.shape, view.stride(), offset)


def _span(root: Encoded, views: list[Encoded]) -> tuple[slice, int]:
    """The matrices of a stack that the views touch, and the bytes ahead of those."""
    if root.dim() < 3 or not all(view.numel() for view in views):
        return slice(None), 0
    each, ends = math.prod(root.shape[1:]) * root.itemsize, []
    for view in views:
        reach = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
        ends += [(view.storage_offset() + at) * view.itemsize // each for at in (0, reach)]
    return slice(min(ends), max(ends) + 1), min(ends) * each


def _on_floats(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator on decoded floats, and encodes those that it may have changed."""
    is_collective = func.namespace == "c10d"  # their schemas do not say what they write
    formal = func._schema.arguments
    given = dict(zip((each.name for each in formal), args, strict=False)) | kwargs
    outputs = [given.get(each.name) for each in formal if is_collective or each.is_write]
    written = {id(t.root().codes) for t in tree_leaves(outputs) if isinstance(t, Encoded)}
    groups: dict[int, list[Encoded]] = {}
    for each in tree_leaves(given):
        if isinstance(each, Encoded):
            groups.setdefault(id(each.root().codes), []).append(each)
        elif written and getattr(each, "dtype", None) == FP8:
            raise InputValueError(
                "FP8 values mean nothing without their scales; write floats into a quantised "
                "weight, or pass both to load_state_dict"
            )
    stand_ins: dict[int, Tensor] = {}
    writes = []
    for key, views in groups.items():
        span, skipped = _span(root := views[0].root(), views)
        floats = root.read(span, key not in written)
        stand_ins |= {id(view): within(floats, view, skipped) for view in views}
        writes += [(root, span, floats)] * (key in written)
    plain, options = tree_map_only(Encoded, lambda view: stand_ins[id(view)], (args, kwargs))
    result = func(*plain, **options)
    for each in tree_leaves(result) if is_collective else ():
        # NCCL's blocking calls have nothing to wait for.
        if isinstance(each, torch.ScriptObject) and (work := torch.distributed.Work.unbox(each)):
            work.wait()
    if any(stand_ins[id(t)].shape != t.shape for views in groups.values() for t in views):
        raise UnsupportedError(f"{func} would resize a quantised weight; clone it first")
    for root, span, floats in writes:
        root.write(span, floats)
    origins = {id(stand_ins[id(view)]): view for views in groups.values() for view in views}
    return tree_map_only(Tensor, lambda t: origins.get(id(t), t), result) if writes else result
