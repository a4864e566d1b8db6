"""The two norms of a decoder layer in SGLang, where what follows them is ours."""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.runtime_context import get_exec, get_parallel
from torch import Tensor, nn

from dg_aot.compat.servers.held import held_by, put_ahead
from dg_aot.compat.servers.norms import Reader, fits, normalize
from dg_aot.compat.servers.options import Call, has_hooks, unhandled_attribute
from dg_aot.compat.servers.sglang_models import (
    DECODER_LAYERS,
    first_set,
    fusion_obstacle,
    kind_of,
    method_of,
)
from dg_aot.compat.servers.sglang_routers import has_our_router
from dg_aot.compat.servers.startup import Census, as_rows, is_served
from dg_aot.formats import PER_ROW

_WEIGHT_OFFSETS = {"layers.layernorm.RMSNorm": 0.0, "layers.layernorm.GemmaRMSNorm": 1.0}
ATTRIBUTES = frozenset({
    "weight", "has_weight", "variance_epsilon", "hidden_size",
    # What only SGLang's own kernels read, and its choice among them.
    "gemma_weight", "_quant_linear", "use_jit_rmsnorm", "_forward_method",
})  # fmt: skip
"""Those of a norm that we handle."""


class _Norm(nn.Module):
    """SGLang's kernels write over their operands, but its torch code does not, and nor do we."""

    dg_aot_call: Call
    dg_aot_offset: float
    dg_aot_reader: Reader | None
    weight: Tensor
    variance_epsilon: float

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self.dg_aot_call.by_name((self, *args), kwargs)
        x, residual = given.get("x"), given.get("residual")
        if self.dg_aot_call.unhandled(given) or not fits(x, residual, self.weight):
            return super().forward(*args, **kwargs)
        return _Norm.compute(**self.dg_aot_call.handled(given))

    def compute(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
    ) -> Any:
        if residual is not None and post_residual_addition is not None:
            residual = (residual + post_residual_addition).to(residual.dtype)
        options = self.variance_epsilon, self.dg_aot_offset, self.dg_aot_reader
        return normalize(x, residual, self.weight, *options)


def take_norms(census: Census, name: str, layer: Any) -> None:
    """`layer` is any module of the model. Its linear layers and its router have been judged."""
    if not (first := DECODER_LAYERS.get(kind_of(layer))):
        return
    for own, path in ("input_layernorm", first), ("post_attention_layernorm", "mlp.gate_up_proj"):
        norm = getattr(layer, own)
        reader = _reader_at(layer, path, norm)
        if not (reader or (path != first and any(map(has_our_router, layer.children())))):
            continue
        if obstacle := _obstacle(norm, reader):
            census.leave(f"{name}.{own}", obstacle)
            continue
        norm.dg_aot_call, norm.dg_aot_reader = Call(type(norm).forward_cuda, _Norm.compute), reader
        norm.dg_aot_offset = _WEIGHT_OFFSETS[kind_of(norm)]
        put_ahead(_Norm, norm)
        census.fuse("norms")


def _reader_at(layer: Any, path: str, norm: nn.Module) -> Reader | None:
    """None unless we serve that linear layer. One with LoRA is no `LinearBase`."""
    modules = [norm]
    for name in path.split("."):
        layer = getattr(layer, name, None)
        modules.append(layer)
    reader = _reader_of(layer) if isinstance(layer, LinearBase) else None
    return reader and reader._replace(path=tuple(modules), in_traces=True)


def _reader_of(linear: Any) -> Reader | None:
    if held := held_by(linear):
        return held.reader() if held.is_prepared else None
    is_static = getattr(linear, "input_scale", None) is not None  # SGLang 1.0 fuses those itself
    if is_static or not is_served(getattr(linear, "weight", None)):
        return None
    method = method_of(linear)
    if not (block := getattr(method, "weight_block_size", None)):
        return Reader(lambda: (linear.weight.T, as_rows(linear.weight_scale)), PER_ROW)
    scale = "weight_scale_inv" if hasattr(linear, "weight_scale_inv") else "weight_scale"
    pow2 = getattr(method.w8a8_block_fp8_linear, "keywords", {}).get("act_scale_ue8m0", False)
    return Reader(lambda: (linear.weight, getattr(linear, scale)), (1, block[1]), pow2)


def _obstacle(norm: Any, reader: Reader | None) -> str | None:
    if kind_of(norm) not in _WEIGHT_OFFSETS:
        return f"norms of the class {type(norm).__name__}"
    call = Call(type(norm).forward_cuda, _Norm.compute)
    if option := call.always_unhandled or unhandled_attribute(norm, ATTRIBUTES):
        return f"norms with {option}"
    if not (isinstance(norm.weight, nn.Parameter) and fits(norm.weight, None, norm.weight)):
        return "norms with no weight, or of a width that dg_aot lacks"
    if has_hooks(norm, *(reader.path if reader else ())):
        return "modules with hooks"
    # That kernel bypasses `forward`, so the norm would be ours only in a long prefill.
    fusing = first_set(get_exec().comm, "flashinfer_allreduce_fusion_backend")
    return fusion_obstacle() or (fusing if get_parallel().tp_size > 1 else None)
