"""The plain GEMM's cubins, one for each config. matmul/spec.py renders them."""

from __future__ import annotations

from dg_aot.matmul.row_layouts import Fusion
from dg_aot.matmul.spec import tuned_kernels

KERNELS = tuned_kernels(Fusion.PLAIN)
