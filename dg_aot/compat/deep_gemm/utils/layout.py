"""DeepGEMM's helpers for the layout of scales and of experts' rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dg_aot.compat import real_deep_gemm
from dg_aot.compat.deep_gemm._lacking import checked_call, require, require_none, shared_setting
from dg_aot.compat.deep_gemm._lacking import no_such_function as __getattr__  # noqa: F401
from dg_aot.dispatch import checks
from dg_aot.errors import InputValueError
from dg_aot.formats import scale_shape
from dg_aot.matmul.row_layouts import CONTIGUOUS_ROWS
from dg_aot.sizes import round_up

__path__: list[str] = []
__all__ = [
    "get_col_major_tma_aligned_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]

GEMM_RECIPES = (1, 128, 128), (1, 1, 128), (1, 32, 32), (1, 1, 32)
"""The rows that share a scale in `a` and in `b`, and the columns in both."""


@checked_call
def get_tma_aligned_size(mn: int, element_size: int) -> int:
    require("element_size", element_size, 1, 2, 4, 8, 16)
    return round_up(mn, 16 // element_size)


@checked_call
def get_mk_alignment_for_contiguous_layout() -> int:
    """Another value can only have been set in the real DeepGEMM."""
    name = "get_mk_alignment_for_contiguous_layout"
    real = real_deep_gemm.modules and real_deep_gemm.attribute(name)
    return real() if real else CONTIGUOUS_ROWS


@shared_setting
def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    require("the contiguous layout's alignment", new_value, CONTIGUOUS_ROWS)


@checked_call
def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    return CONTIGUOUS_ROWS


@checked_call
def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """`sf` itself, or a copy, with each column's rows side by side and padded to 16 bytes."""
    if checks.tensor("sf", sf, (torch.float32,)).dim() not in (2, 3):
        raise InputValueError(f"sf has shape {list(sf.shape)}, but must have 2 or 3 dimensions")
    height = get_tma_aligned_size(sf.shape[-2], sf.element_size())
    strides = (height * sf.shape[-1], 1, height)[-sf.dim() :]
    return sf if sf.stride() == strides else sf.new_empty_strided(sf.shape, strides).copy_(sf)


@checked_call
def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    require_none("psum_layout", psum_layout)
    require("recipe", recipe, *GEMM_RECIPES, *(each[1:] for each in GEMM_RECIPES))
    block_rows = recipe[0] if is_sfa else recipe[-2]
    shape = (mn, k) if num_groups is None else (num_groups, mn, k)
    needed = scale_shape(shape, (block_rows, recipe[-1]))
    if checks.tensor("sf", sf, (torch.float32,)).shape != needed:
        raise InputValueError(f"sf has shape {list(sf.shape)}, but needs {list(needed)}")
    return get_mn_major_tma_aligned_tensor(sf) if block_rows == 1 else sf


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_col_major_tma_aligned_tensor = get_mn_major_tma_aligned_tensor
