"""Prepared weights in a server's layer.

The server's own method makes the checkpoint's parameters and loads them. We then repack those into
parameters of our own, and empty the large ones, so that any other reader of them fails at once.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.compat.servers.norms import Reader, pair_of
from dg_aot.compat.servers.rules import READ_BY_MODEL, Gating, Verdict
from dg_aot.compat.servers.stored import Stored
from dg_aot.errors import InputValueError
from dg_aot.formats import ACTIVATIONS, TOKEN_BLOCK
from dg_aot.ops.gemm.op import gemm
from dg_aot.ops.moe.op import moe
from dg_aot.ops.quantize.op import quantize
from dg_aot.weights.prepared import PreparedWeights, codecs_for, of_tensors, prepare_weights

_HANDLED = re.compile(
    r"weight(_packed|_scale|_scale_inv|_scale_2|_global_scale|_bias)?|bias"
    # Scales of 4-bit tokens, which Hopper lacks, what only restates the shape, and a copy of the
    # scales that SGLang 0.5 makes for Blackwell.
    r"|input(_global)?_scale|weight_shape|blockscale_swizzled"
)
_EXPERTS_ORDER = "weight_g_idx", "g_idx_sort_indices"
"""Experts have these whether or not their groups are reordered, which their settings tell."""
_READERS = "is_bmm", "_retain_weight_for_gather"
"""A model sets these on a layer whose weights it uses outside the layer's `forward`."""
_VALUE_TYPES = torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn


class Matrix:
    """A linear layer's weight, or one stack of experts. Its parameters' names share a prefix."""

    def __init__(
        self, layer: Any, prefix: str, stored: Stored, activations: str, parts: list[int]
    ) -> None:
        """`parts` has the rows of each projection that the server has fused into it."""
        self.layer, self.prefix, self.stored = layer, prefix, stored
        self.activations, self.parts, self.is_interleaved = activations, parts, False
        self._last: PreparedWeights | None = None
        self._names = tuple(f"dg_aot_{prefix}{name}" for name in ("data", "scale", "bias"))
        self._codec, self.k = "", 0

    def _find(self, *names: str) -> Any:
        found = (self.layer._parameters.get(self.prefix + name) for name in names)
        return next((each for each in found if each is not None), None)

    @property
    def large(self) -> tuple[Any, Any]:
        """The checkpoint's values and scales."""
        return self._find("weight_packed", "weight"), self._find("weight_scale", "weight_scale_inv")

    @property
    def sources(self) -> dict[str, Any]:
        """Every parameter of the checkpoint."""
        return {
            name.removeprefix(self.prefix): value
            for name, value in self.layer._parameters.items()
            if name.startswith(self.prefix) and not name.startswith("dg_aot_") and value is not None
        }

    @property
    def _is_transposed(self) -> bool:
        return getattr(self.large[0], "is_transposed", False)

    def obstacle(self, k: int) -> str | None:
        for name, value in self.sources.items():
            is_known = _HANDLED.fullmatch(name) or (self.prefix and name in _EXPERTS_ORDER)
            if value.numel() and not is_known:
                return f"layers with {name}"
        if any(getattr(self.layer, name, False) for name in _READERS):
            return READ_BY_MODEL
        data, scale = self.large
        if data is None or scale is None or data.dtype not in _VALUE_TYPES:
            return "weights that the server quantises or widens by itself"
        groups = scale.shape[-2 if self._is_transposed else -1]
        return None if groups * self.stored.group == k else "scales of another shard's size"

    def make_room(self, k: int) -> None:
        """Lets the prepared values take the place of the checkpoint's, which are a little smaller.

        A server that can sleep keeps its weights in a pool, which gives no freed block back while
        the model loads. A new block for each stack would then need the memory twice.
        """
        data, codecs = self.large[0], codecs_for(self.stored.format, self.activations)
        codec = next(each for each in codecs if each.group == self.stored.group)
        size = codec.empty((len(data), sum(self.parts), k), torch.device("meta")).nbytes
        if size > data.nbytes:
            room = torch.zeros(size, dtype=torch.uint8, device=data.device)
            data.data = room[: data.nbytes].view(data.dtype).view(data.shape)

    def prepare(self, has_bias: bool) -> None:
        """Repacks what was loaded. Memory that the layer has from before is written in place."""
        data, scale = (each.data for each in self.large)
        if not data.numel():  # nothing was loaded since the last time
            return
        if self._is_transposed:
            data, scale = data.mT, scale.mT
        new = prepare_weights(
            *(data, self._in_own_type(scale), self.stored.format),
            activations=self.activations,
            global_scale=self._global_scale(data.device),
            interleaved=self.is_interleaved,
            device=self._last and self._last.device,
        )
        self._codec, self.k = new.codec, new.k
        if self._last is None and data.untyped_storage().nbytes() == new.data.nbytes:
            room = new.data.new_empty(0).set_(data.untyped_storage())
            new.data = room.view(new.data.shape).copy_(new.data)
        new.data, new.scale = self._keep(0, new.data), self._keep(1, new.scale)
        if has_bias and (bias := self._find("bias", "weight_bias")) is not None:
            halves = (bias[:, ::2], bias[:, 1::2]) if self.is_interleaved else (bias,)
            self._keep(2, torch.cat(halves, 1).to(new.device))
        self._last = new
        for each in self.large:
            each.data = torch.empty(0, dtype=each.dtype, device=new.device)

    def unpack(self) -> None:
        """Gives the checkpoint's large parameters their values back, on the host."""
        if self._last and not self.large[0].numel():
            for param, value in zip(self.large, self._last.to_checkpoint("cpu"), strict=False):
                if param.dtype == torch.float32:
                    value = value.view(torch.float8_e8m0fnu).float()
                param.data = value.mT.contiguous() if self._is_transposed else value

    def _in_own_type(self, scale: Tensor) -> Tensor:
        """SGLang widens the E8M0 scales of DeepSeek-V4's experts."""
        if scale.dtype != torch.float32:
            return scale
        narrow = (scale.view(torch.int32) >> 23).to(torch.uint8)
        if not torch.equal(narrow.view(torch.float8_e8m0fnu).float(), scale):
            raise InputValueError(
                f"the {self.stored.format} scales of {self.prefix}weight are not powers of two; "
                "check the checkpoint, or unset DG_AOT_PLUGIN"
            )
        return narrow

    def _global_scale(self, device: torch.device) -> Tensor | None:
        """One for each row, since fused projections may each have their own."""
        factor, divisor = self._find("weight_scale_2"), self._find("weight_global_scale")
        if factor is None and divisor is None:
            return None
        each: Tensor = (1 / divisor.data if factor is None else factor.data).to(
            device, torch.float32
        )
        each = each.reshape(len(each), -1) if self.prefix else each
        each = each.expand(*each.shape[:-1], len(self.parts))
        if self.is_interleaved:
            return each.tile(self.parts[0])
        return each.repeat_interleave(torch.tensor(self.parts, device=device), -1)

    def _keep(self, place: int, value: Tensor) -> Tensor:
        if (old := self.layer._parameters.get(self._names[place])) is not None:
            return old.data.copy_(value)  # type: ignore[no-any-return]
        self.layer.register_parameter(self._names[place], nn.Parameter(value, requires_grad=False))
        return value

    @property
    def weights(self) -> PreparedWeights:
        data, scale, _ = self._names
        layer = self.layer
        return of_tensors(getattr(layer, data), getattr(layer, scale), self._codec, self.k)

    @property
    def bias(self) -> Tensor | None:
        return self.layer._parameters.get(self._names[2])  # type: ignore[no-any-return]


class Held:
    """What a layer that we serve bears as `dg_aot_held`."""

    def __init__(self, verdict: Verdict, *matrices: tuple[Matrix, int]) -> None:
        """Each matrix comes with its K."""
        self.recipe, self.matrices = str(verdict.recipe), [matrix for matrix, _ in matrices]
        self._widths, self.has_bias = [k for _, k in matrices], False

    @property
    def is_prepared(self) -> bool:
        return bool(self.matrices[0].k)

    def obstacle(self) -> str | None:
        """Asked once the parameters are made, and again before they are first repacked."""
        if self.is_prepared:
            return None
        return next(filter(None, map(Matrix.obstacle, self.matrices, self._widths)), None)

    def prepare(self) -> None:
        for matrix in self.matrices:
            matrix.prepare(self.has_bias)


class HeldLinear(Held):
    def __init__(self, layer: Any, stored: Stored, verdict: Verdict, k: int, parts: Any) -> None:
        super().__init__(verdict, (Matrix(layer, "", stored, verdict.activations, list(parts)), k))

    def reader(self) -> Reader:
        (matrix,) = self.matrices
        return Reader(lambda: matrix.weights, TOKEN_BLOCK if matrix.activations == "fp8" else None)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        (matrix,) = self.matrices
        tokens: Any = x
        if matrix.activations == "fp8":
            tokens = pair_of(x, TOKEN_BLOCK, False) or quantize(x)
        return gemm(tokens, matrix.weights, out_dtype=x.dtype, bias=bias)


class HeldExperts(Held):
    def __init__(
        self,
        layer: Any,
        stored: Stored,
        verdict: Verdict,
        sizes: tuple[int, int],
        gating: Gating,
        *,
        is_interleaved: bool,
        has_bias: bool,
    ) -> None:
        """`sizes` are the hidden size, and this rank's share of the intermediate one."""
        (hidden, inner), tokens = sizes, verdict.activations
        halves = [inner] * (1 + ACTIVATIONS[gating.activation].has_gate)
        gate_up = Matrix(layer, "w13_", stored, tokens, halves)
        down = Matrix(layer, "w2_", stored, tokens, [hidden])
        super().__init__(verdict, (gate_up, hidden), (down, inner))
        gate_up.is_interleaved, self.has_bias, self._gating = is_interleaved, has_bias, gating

    def make_room(self) -> None:
        for matrix, k in zip(self.matrices, self._widths, strict=True):
            matrix.make_room(k)

    def mix(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        out: Tensor | None = None,
        total_experts: int | None = None,
    ) -> Tensor:
        gate_up, down = self.matrices
        return moe(
            *(x, gate_up.weights, down.weights, ids, weights),
            out=out,
            activation=self._gating.activation,
            limit=self._gating.limit,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            total_experts=total_experts,
        )


def held_by(layer: Any) -> Any:
    return getattr(layer, "dg_aot_held", None)


def obstacle_of(layer: Any) -> str | None:
    """Why a layer in one of the prepared formats was left."""
    return getattr(layer, "dg_aot_obstacle", None)


@functools.cache
def _mixed(ours: type, theirs: type) -> type:
    return type(theirs.__name__, (ours, theirs), {})


def put_ahead(ours: type, part: Any) -> None:
    """Puts a class ahead of the object's own. The servers go by a class's name, so that stays."""
    part.__class__ = _mixed(ours, part.__class__)


def adopt(layer: Any, method: Any, ours: type, held: Held) -> None:
    layer.dg_aot_held = held
    put_ahead(ours, method)


def leave(layer: Any, method: Any, obstacle: str) -> None:
    """Gives the layer to the server's method, which must still have the checkpoint's tensors."""
    if held_by(layer):
        layer.dg_aot_held, method.__class__ = None, type(method).__bases__[1]
    layer.dg_aot_obstacle = obstacle
