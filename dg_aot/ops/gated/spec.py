"""The cubins of the GEMMs that apply the gate: the dense ones, and the first GEMM of `moe`."""

from __future__ import annotations

from dg_aot.matmul.row_layouts import Fusion
from dg_aot.matmul.spec import tuned_kernels

KERNELS = tuned_kernels(Fusion.GATED, Fusion.MOE)
