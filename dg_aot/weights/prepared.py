"""`prepare_weights`, and the weights that it returns."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any, final

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from dg_aot.errors import InputTypeError, InputValueError, UnsupportedError
from dg_aot.weights.checkpoint import (
    Checkpoint,
    Spelling,
    checked_checkpoint,
    codec_for_groups,
    empty_checkpoint,
)
from dg_aot.weights.codec import Codec
from dg_aot.weights.pieces import CODECS, Lost, Originals, pack_into, unpack_into

Device = torch.device | str | int | None

_ASKED_FOR = {name: (each.checkpoint_format, each.activations) for name, each in CODECS.items()}


@dataclass(frozen=True)
class _Record:
    """All but the kernels' two tensors. A traced program takes any weights with an equal one."""

    codec: str
    k: int
    spelling: Spelling | None = field(default=None, compare=False)
    originals: list[Originals] = field(default_factory=list, compare=False, repr=False)


@final
class PreparedWeights:
    """Weights `[N, K]` or `[E, N, K]` as the kernels read them. `prepare_weights` makes them."""

    def __init__(self, data: Tensor, scale: Tensor, record: _Record) -> None:
        self.data, self.scale, self._record = data, scale, record
        self.codec, self.k = record.codec, record.k
        self.format, self.activations = _ASKED_FOR.get(record.codec, (record.codec, "fp8"))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.scale.shape[:-1], self.k))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The size of what the kernels read."""
        return self.data.nbytes + self.scale.nbytes

    @property
    def rounded(self) -> int:
        """How many weights differ from the checkpoint's, being far below their row's largest."""
        return sum(int(kept.lost.rounded.sum()) for kept in self._origin()[1])

    @property
    def global_scale(self) -> Tensor | None:
        """If the format has one, a copy `[N]` or `[E, N]`, in the checkpoint's order of rows."""
        if not CODECS[self.codec].has_global_scale:
            return None
        factors = self.scale[..., 0].clone()
        if self._origin()[0].is_interleaved:
            return torch.stack(factors.chunk(2, -1), -1).flatten(-2)
        return factors

    def __repr__(self) -> str:
        tokens = ", activations='float'" * (self.activations == "float")
        place = f"shape={list(self.shape)}, device='{self.device}'"
        return f"PreparedWeights({self.format!r}{tokens}, {place})"

    def __getitem__(self, experts: int | slice) -> PreparedWeights:
        """One expert, or a range of them, in the same memory."""
        if self.scale.dim() != 3:
            raise InputValueError(f"{self} is one matrix, and has no experts to index")
        if isinstance(experts, slice):
            originals = self._record.originals[experts]
        elif isinstance(experts, bool) or not hasattr(experts, "__index__"):
            raise InputTypeError(f"the index is {experts!r}, but must be an expert or a slice")
        else:
            experts = operator.index(experts)
            originals = self._record.originals[experts:][:1]
        return self._with(self.data[experts], self.scale[experts], originals)

    def reload(
        self, data: Tensor, scale: Tensor, global_scale: Tensor | float | None = None
    ) -> None:
        """Prepares other weights of this shape, from any device, into the same memory."""
        codec, (spelling, originals) = CODECS[self.codec], self._origin()
        source = checked_checkpoint(codec, data, scale, global_scale, spelling.is_interleaved)
        if source.shape != self.shape:
            one = "; for one expert, call weights[expert].reload" * (source.shape == self.shape[1:])
            raise InputValueError(
                f"data and scale hold weights of shape {list(source.shape)}, but these have "
                f"{list(self.shape)}{one}"
            )
        if source.spelling.scale_rows != spelling.scale_rows:
            raise InputValueError(
                f"scale has blocks of {source.spelling.scale_rows}×32, but these weights had "
                f"{spelling.scale_rows}×32; call prepare_weights"
            )
        if source.scale.element_size() > 1 and source.scale.dtype != spelling.scale_type:
            raise InputTypeError(
                f"scale has dtype {source.scale.dtype}, but these weights had "
                f"{spelling.scale_type}; call prepare_weights"
            )
        for kept, new in zip(originals, _pack(codec, source, self.data, self.scale), strict=True):
            kept.lost, kept.scale = new.lost, new.scale

    def to_checkpoint(self, device: Device = None) -> tuple[Tensor, Tensor]:
        """The checkpoint's `data` and `scale`, bit for bit, in the types that were first given."""
        codec, (spelling, originals) = CODECS[self.codec], self._origin()
        target = empty_checkpoint(codec, tuple(self.shape), spelling, _device(device, self.device))
        unpack_into(codec, target, self.data, self.scale, originals)
        return target.spelled()

    def to(self, device: Device) -> PreparedWeights:
        """These weights if they are on that device, and else a copy there."""
        there = _device(device, self.device)
        return self if there == self.device else self._copy(there)

    def __deepcopy__(self, memo: dict[int, Any]) -> PreparedWeights:
        return self._copy(self.device)

    def __getstate__(self) -> dict[str, Any]:
        """Only tensors and plain values, which `torch.load` takes by default."""
        record = self._record
        return {
            "format": self.codec,
            "k": self.k,
            "data": self.data.view(torch.uint8),  # pickle cannot load FP8
            "scale": self.scale,
            "spelling": record.spelling and tuple(record.spelling),
            "originals": [(*kept.lost, kept.scale) for kept in record.originals],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        originals = [Originals(Lost(*lost), scale) for *lost, scale in state["originals"]]
        spelling = state["spelling"] and Spelling(*state["spelling"])
        record = _Record(state["format"], state["k"], spelling, originals)
        data = state["data"].view(CODECS[record.codec].dtype)
        PreparedWeights.__init__(self, data, state["scale"], record)

    def _origin(self) -> tuple[Spelling, list[Originals]]:
        if self._record.spelling is None:
            raise UnsupportedError(
                "these weights were rebuilt from a saved program's tensors, and know nothing of "
                "their checkpoint; call prepare_weights on it"
            )
        return self._record.spelling, self._record.originals

    def _with(self, data: Tensor, scale: Tensor, originals: list[Originals]) -> PreparedWeights:
        record = _Record(self.codec, self.k, self._record.spelling, originals)
        return PreparedWeights(data, scale, record)

    def _copy(self, device: torch.device) -> PreparedWeights:
        data, scale = _empty(CODECS[self.codec], tuple(self.shape), device)
        originals = [Originals(kept.lost, kept.scale) for kept in self._record.originals]
        return self._with(data.copy_(self.data), scale.copy_(self.scale), originals)


def prepare_weights(
    data: Tensor,
    scale: Tensor,
    format: str,
    *,
    activations: str,
    global_scale: Tensor | float | None = None,
    interleaved: bool = False,
    device: Device = None,
) -> PreparedWeights:
    """Repacks a checkpoint's `data` and `scale`, for one matrix or for a stack of experts.

    `format` is `"mxfp4"`, `"nvfp4"`, `"int4"` or `"mxfp8"`. With `activations="float"` the weights
    multiply BF16 or FP16 tokens as they are, and with `"fp8"` quantised ones. NVFP4 needs the
    `global_scale` that multiplies it, for each matrix or each row. With `interleaved`, the gate has
    the even rows and the up projection the odd ones, as in gpt-oss. The result lies on `device`, or
    else where `data` does.
    """
    codec = codec_for_groups(codecs_for(format, activations), data, scale)
    source = checked_checkpoint(codec, data, scale, global_scale, bool(interleaved))
    values, scales = _empty(codec, source.shape, _device(device, source.data.device))
    originals = _pack(codec, source, values, scales)
    return PreparedWeights(
        values, scales, _Record(codec.name, source.shape[-1], source.spelling, originals)
    )


def codecs_for(format: object, activations: object) -> list[Codec]:
    """The codecs that `prepare_weights` picks among, by the size of the checkpoint's groups."""
    known = dict.fromkeys(name for name, _ in _ASKED_FOR.values())
    if not isinstance(format, str) or format not in known:
        raise InputValueError(f"format is {format!r}, but must be {' or '.join(map(repr, known))}")
    if not isinstance(activations, str) or activations not in ("fp8", "float"):
        raise InputValueError(f"activations is {activations!r}, but must be 'fp8' or 'float'")
    found = [CODECS[name] for name, asked in _ASKED_FOR.items() if asked == (format, activations)]
    if not found:
        tokens, other = ("FP8", "fp8") if activations == "float" else ("BF16 and FP16", "float")
        raise UnsupportedError(
            f"activations is {activations!r}, but {format} has kernels only for {tokens} tokens; "
            f"pass {other!r}"
        )
    return found


def of_tensors(data: Tensor, scale: Tensor, codec: str, k: int) -> PreparedWeights:
    """Weights from an operator's arguments. The operation checks that those agree."""
    return PreparedWeights(data, scale, _Record(codec, k))


def _pack(codec: Codec, source: Checkpoint, values: Tensor, scales: Tensor) -> list[Originals]:
    if values.is_meta:
        raise InputValueError("weights cannot be prepared on the meta device; name a real one")
    return pack_into(codec, source, values, scales)


def _empty(codec: Codec, shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # or else only inference mode could reload them
        scales = torch.empty((*shape[:-1], 1), dtype=torch.float32, device=device)
        return codec.empty(shape, device), scales


def _device(given: Device, usual: torch.device) -> torch.device:
    """With its index, where it has one."""
    if given is None:
        return usual
    if not isinstance(given, (torch.device, str, int)):
        raise InputTypeError(f"device is {given!r}, but must be a device; the format is fixed")
    return torch.empty(0, device=given).device


torch.serialization.add_safe_globals([PreparedWeights])
# torch.export takes arguments apart, and puts a module's attributes together again.
pytree.register_pytree_node(
    PreparedWeights,
    lambda weights: ([weights.data, weights.scale], weights._record),
    lambda tensors, record: PreparedWeights(*tensors, record),  # type: ignore[call-arg]
    serialized_type_name="dg_aot.PreparedWeights",
    to_dumpable_context=lambda record: f"{record.codec} {record.k}",
    from_dumpable_context=lambda text: _Record(text.split()[0], int(text.split()[1])),
    flatten_with_keys_fn=lambda weights: (
        [(pytree.GetAttrKey(name), getattr(weights, name)) for name in ("data", "scale")],
        weights._record,
    ),
)
