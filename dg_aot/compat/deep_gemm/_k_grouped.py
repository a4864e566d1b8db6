"""DeepGEMM's weight gradients of experts."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from dg_aot.compat.deep_gemm._lacking import checked_call, require, require_none
from dg_aot.compat.deep_gemm._spellings import also_named
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES, Operand
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.formats import SCALE_BLOCK
from dg_aot.ops.gemm.op import gemm

__all__ = ["k_grouped_fp8_gemm_nt_contiguous"]


@checked_call
@also_named(ks_cpu="ks", ks_tensor="grouped_layout")
def k_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    ks: Sequence[int],
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool | None = False,
    epilogue: object = None,
) -> None:
    """`d[g] = c[g] + a_g @ b_g.T`. The values are each group's own matrix, one after the other, so
    that each takes a launch. The scales are one matrix for all."""
    require("recipe", recipe, (1, 1, 128))
    require("use_psum_layout", use_psum_layout, False)
    # Releases without this argument have their epilogue in its place.
    require("use_padded_sf_layout", use_padded_sf_layout, False, None)
    require_none("epilogue", epilogue)
    if ks is None:
        raise InputTypeError("ks is None, but must list each group's K")
    sizes = [checks.integer("ks", k) for k in ks]
    if any(k < 0 or k % SCALE_BLOCK for k in sizes):
        raise InputValueError(f"ks is {sizes}, but each must be a multiple of {SCALE_BLOCK}")
    _, m, n = checks.shaped("d", checks.tensor("d", d, FLOAT_TYPES), (len(sizes), "M", "N")).shape
    operands = []
    for name, given, rows in ("a", a, m), ("b", b, n):
        data, scale = checks.pair(name, given)
        data = checks.shaped(f"{name}.data", data.flatten(), (rows * sum(sizes),))
        checks.shaped(f"{name}.scale", scale, (rows, sum(sizes) // SCALE_BLOCK))
        flat = zip(data.split([rows * k for k in sizes]), sizes, strict=True)
        values = [part.view(rows, k) for part, k in flat]
        operands.append(zip(values, scale.split([k // SCALE_BLOCK for k in sizes], 1), strict=True))
    if c is not None and c is not d:
        d.copy_(checks.shaped("c", checks.tensor("c", c, FLOAT_TYPES), d.shape))
    for out, left, right in zip(d, *operands, strict=True):
        gemm(left, right, out=out, accumulate=c is not None)
