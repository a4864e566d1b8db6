"""An operation's weights, which are a plain pair or prepared: their checks, and their operators'
arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import Operand, Quantized, Tokens, unwrapped
from dg_aot.dispatch.scales import ScaleAccess, find_format, format_of, scale_access, token_block_of
from dg_aot.errors import InputValueError
from dg_aot.formats import FORMATS, TOKEN_BLOCK, Block, Format
from dg_aot.kernel.operands import Strides
from dg_aot.matmul.problem import K_MULTIPLE
from dg_aot.weights.codec import Codec
from dg_aot.weights.pieces import CODECS
from dg_aot.weights.prepared import PreparedWeights, of_tensors

Weights = Operand | PreparedWeights
"""Weights as callers may pass them."""


def tensors_of(weights: Any) -> Any:
    """The `(data, scale)` that kernels read."""
    return (weights.data, weights.scale) if type(weights) is PreparedWeights else weights


def takes_floats(weights: object) -> bool:
    return isinstance(weights, PreparedWeights) and weights.activations == "float"


def tokens_for(weights: object, name: str, value: object) -> Tokens:
    """Checks that the tokens are of the kind that these weights multiply."""
    if takes_floats(unwrapped(weights)):
        return Tokens(checks.float_tokens(name, value), None)
    return Tokens(*checks.pair(name, value))


def schema_of(name: str) -> str:
    """The last arguments of an operator, which tell prepared weights from a plain pair."""
    return f"str? {name}_format=None, SymInt {name}_k=0"


def to_operator(name: str, weights: object) -> tuple[Operand, tuple[Any, ...]]:
    """The two tensors, and the arguments of `schema_of`, which a plain pair leaves out."""
    weights = unwrapped(weights)
    if isinstance(weights, PreparedWeights):
        return (weights.data, weights.scale), (weights.codec, weights.k)
    return _plain(name, weights), ()


def from_operator(data: Tensor, scale: Tensor, format: str | None = None, k: int = 0) -> Weights:
    return (data, scale) if format is None else of_tensors(data, scale, format, k)


def operator_shape(
    data: Tensor, scale: Tensor, format: str | None = None, k: int = 0
) -> tuple[int, ...]:
    """`[..., N, K]`, for an operator's fake."""
    return tuple(data.shape) if format is None else (*scale.shape[:-1], k)


def operator_token_block(tokens: Operand, weights: Operand, format: str | None = None) -> Block:
    """The block of the format's tokens, for a fake. The real operator refuses bad operands."""
    found = FORMATS.get(format) if format else find_format(Quantized(*weights), Quantized(*tokens))
    return found.token_block if found else TOKEN_BLOCK


class CheckedWeights(NamedTuple):
    name: str
    data: Tensor
    scale: Tensor
    shape: tuple[int, ...]
    """`[..., N, K]`, however the values are packed."""
    prepared: Codec | None

    @property
    def shape_name(self) -> str:
        """What has that shape, for an error."""
        return self.name if self.prepared else f"{self.name}.data"

    @property
    def tensors(self) -> dict[str, Tensor | None]:
        return {f"{self.name}.data": self.data, f"{self.name}.scale": self.scale}

    def format(self, tokens_name: str = "", tokens: Tokens | None = None) -> Format:
        """The one place where an operation learns its weights' format."""
        pair = (
            None if tokens is None or tokens.scale is None else Quantized(tokens.data, tokens.scale)
        )
        if self.prepared is None:
            return format_of(self.name, Quantized(self.data, self.scale), tokens_name, pair)
        if self.prepared.widens_tokens and pair is not None:
            return self.prepared.formats[torch.float16]
        if self.prepared.formats and tokens is not None:
            return self.prepared.formats[checks.float_tokens(tokens_name, tokens.as_passed()).dtype]
        if pair is not None:
            token_block_of(tokens_name, pair, self.prepared.format)
        return self.prepared.format

    def scale_access(self, found: Format, group_dims: int) -> ScaleAccess:
        like = Quantized(torch.empty(self.shape, device="meta"), self.scale)
        return scale_access(like, found.weight_block, group_dims, found.reads_e8m0)

    def strides(self, group_dims: int) -> Strides:
        """For fragments, the second stride is the bytes from one 64 of K to the next."""
        name, data = f"{self.name}.data", self.data
        if self.prepared is None:
            return checks.fp8_strides(name, data, group_dims)
        matrix = data[0] if group_dims else data
        group = data.stride(0) if group_dims and len(data) > 1 else matrix.numel()
        if not matrix.is_contiguous() or group < matrix.numel() or group % K_MULTIPLE:
            raise InputValueError(f"{name} has strides {data.stride()}; call .contiguous()")
        return Strides(group * group_dims, matrix[0].numel(), 1)


def check_weights(name: str, value: object) -> CheckedWeights:
    if not isinstance(value, PreparedWeights):
        data, scale = _plain(name, value)
        return CheckedWeights(name, data, scale, tuple(data.shape), None)
    if not (codec := CODECS.get(value.codec)):
        names = " or ".join(map(repr, CODECS))
        raise InputValueError(f"{name}'s format is {value.codec!r}, but must be {names}")
    data = checks.tensor(f"{name}.data", value.data, (codec.dtype,))
    scale = checks.tensor(f"{name}.scale", value.scale, (torch.float32,))
    shape = tuple(checks.shaped(f"{name}.scale", scale, ("N", 1), ("E", "N", 1)).shape[:-1])
    shape += (value.k,)
    if value.k <= 0 or value.k % codec.group:
        raise InputValueError(f"{name} has K = {value.k}, but needs a multiple of {codec.group}")
    checks.shaped(f"{name}.data", data, codec.empty(shape, torch.device("meta")).shape)
    return CheckedWeights(name, data, scale, shape, codec)


def _plain(name: str, value: object) -> Quantized:
    data = value[0] if isinstance(value, (tuple, list)) and len(value) == 2 else None
    if isinstance(data, Tensor) and data.dtype in CODECS["mxfp4"].data_types:
        fix = "; convert floats with dg_aot.quantize, and 4-bit weights with dg_aot.prepare_weights"
        checks.tensor(f"{name}.data", data, (checks.FP8,), fix)
    return checks.pair(name, value)
