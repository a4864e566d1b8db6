"""DeepGEMM's BF16 GEMMs, run by torch. None waits for the GPU."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from dg_aot import settings
from dg_aot.compat.deep_gemm._gemms import check_contiguous, padded_ends
from dg_aot.compat.deep_gemm._lacking import checked_call, require_none
from dg_aot.compat.deep_gemm._spellings import also_named, spelled
from dg_aot.dispatch import checks
from dg_aot.errors import InputValueError, UnsupportedError
from dg_aot.matmul.row_layouts import CONTIGUOUS_ROWS

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
]


def _check(epilogue: object, **operands: tuple[Tensor | None, str]) -> None:
    """Each comes with a letter for each of its dimensions. `layout` holds indices."""
    require_none("epilogue", epilogue)
    if settings.batch_invariant():
        raise UnsupportedError(
            "dg_aot's stand-in for deep_gemm runs BF16 GEMMs on torch, which is not "
            "batch-invariant; install the real DeepGEMM, or switch that mode off"
        )
    sizes: dict[str, int] = {}
    for name, (given, dims) in operands.items():
        dtypes = checks.INDEX_TYPES if name == "layout" else (torch.bfloat16,)
        shape = checks.tensor(name, given, dtypes).shape
        pairs = zip(dims, shape, strict=False)
        if len(shape) != len(dims) or any(sizes.setdefault(d, size) != size for d, size in pairs):
            needed = ", ".join(str(sizes.get(dim, dim)) for dim in dims)
            raise InputValueError(f"{name} has shape {list(shape)}, but needs [{needed}]")
    checks.same_device({name: given for name, (given, _) in operands.items()})


@checked_call
def bf16_gemm_nt(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "nk",
    alpha: float | None = None,
    epilogue: object = None,
) -> None:
    """`d = c + alpha * a @ b.T`."""
    _check(epilogue, a=(a, "MK"), b=(b, "NK"), d=(d, "MN"), c=(d if c is None else c, "MN"))
    addend, beta = (d, 0) if c is None else (c, 1)
    with torch.no_grad():
        torch.addmm(addend, a, b.T, beta=beta, alpha=1 if alpha is None else alpha, out=d)


@checked_call
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    compiled_dims: str = "nk",
    epilogue: object = None,
) -> None:
    """It multiplies and writes the unused rows too."""
    _check(epilogue, a=(a, "GMK"), b=(b, "GNK"), d=(d, "GMN"), layout=(masked_m, "G"))
    with torch.no_grad():
        torch.bmm(a, b.mT, out=d)


@checked_call
@also_named(m_indices="grouped_layout")
def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: object = None,
) -> None:
    layout, length = grouped_layout, "G" if use_psum_layout else "M"
    _check(epilogue, a=(a, "MK"), b=(b, "GNK"), d=(d, "MN"), layout=(layout, length))
    check_contiguous(expected_m_for_psum_layout)
    if not len(a):
        return
    a, b = a.detach(), b.detach().mT
    if use_psum_layout:
        d.copy_(functional.grouped_mm(a, b, offs=padded_ends(layout, len(d)).int()))
        return
    # torch needs the experts in order, and a layout may have them in any.
    first_rows = torch.arange(len(a), device=a.device).bitwise_and_(-CONTIGUOUS_ROWS)
    experts, order = layout[first_rows].sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(b), device=a.device), right=True)
    d[order] = functional.grouped_mm(a[order], b, offs=ends.int())
    d.masked_fill_(((layout < 0) | (layout >= len(b)))[:, None], 0)


bf16_gemm_nn = spelled("bf16_gemm_nn", bf16_gemm_nt, "b")
bf16_gemm_tn = spelled("bf16_gemm_tn", bf16_gemm_nt, "ab")
bf16_gemm_tt = spelled("bf16_gemm_tt", bf16_gemm_nt, "a")
m_grouped_bf16_gemm_nn_contiguous = spelled(
    "m_grouped_bf16_gemm_nn_contiguous", m_grouped_bf16_gemm_nt_contiguous, "b"
)
