"""DeepGEMM's Hopper interface, run by dg_aot. docs/deep-gemm.md lists the differences."""

from dg_aot.compat.deep_gemm import testing, utils
from dg_aot.compat.deep_gemm._bf16 import *  # noqa: F403
from dg_aot.compat.deep_gemm._gemms import *  # noqa: F403
from dg_aot.compat.deep_gemm._indexer import *  # noqa: F403
from dg_aot.compat.deep_gemm._k_grouped import *  # noqa: F403
from dg_aot.compat.deep_gemm._lacking import no_such_function as __getattr__
from dg_aot.compat.deep_gemm._prenorm import *  # noqa: F403
from dg_aot.compat.deep_gemm._settings import *  # noqa: F403
from dg_aot.compat.deep_gemm.utils import *  # noqa: F403
from dg_aot.version import __version__

# ruff: noqa: F401
