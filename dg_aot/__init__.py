"""FP8 block-scaled matrix multiplication for NVIDIA Hopper, compiled ahead of time.

The names in `__all__`, `dg_aot.nn` and `dg_aot.compat` are the public interface. Each loads at
first use, so that the build and the command line run without torch.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from dg_aot import catalog
from dg_aot.activity import stats
from dg_aot.errors import (
    BundleError,
    CompileError,
    DriverError,
    Error,
    InputTypeError,
    InputValueError,
    MissError,
    RoutingError,
    TableError,
    UnsupportedError,
)
from dg_aot.version import __version__

if TYPE_CHECKING:
    from dg_aot.compiler.toolchain import version_key
    from dg_aot.custom.arguments import pack
    from dg_aot.custom.builder import KernelBuilder
    from dg_aot.custom.kernel import Kernel
    from dg_aot.dispatch.backends import Backend, get_backend, register_backend
    from dg_aot.dispatch.operands import Quantized
    from dg_aot.ops.gated.op import gated_gemm
    from dg_aot.ops.gemm.op import batched_gemm, contiguous_gemm, gemm, grouped_gemm, masked_gemm
    from dg_aot.ops.indexer.op import mqa_logits, paged_mqa_logits
    from dg_aot.ops.moe.op import moe
    from dg_aot.ops.norm.op import rms_norm_quantize
    from dg_aot.ops.quantize.op import dequantize, quantize, quantize_both, silu_mul_quantize
    from dg_aot.ops.route.op import route
    from dg_aot.ops.wgrad.op import k_grouped_gemm
    from dg_aot.runtime import explain, get_num_sms, preload, set_num_sms
    from dg_aot.weights.prepared import PreparedWeights, prepare_weights

__all__ = [
    "Backend", "BundleError", "CompileError", "DriverError", "Error", "InputTypeError",
    "InputValueError", "Kernel", "KernelBuilder", "MissError", "PreparedWeights", "Quantized",
    "RoutingError", "TableError", "UnsupportedError", "__version__", "batched_gemm",
    "contiguous_gemm", "dequantize", "explain", "gated_gemm", "gemm", "get_backend", "get_num_sms",
    "grouped_gemm", "k_grouped_gemm", "masked_gemm", "moe", "mqa_logits", "pack",
    "paged_mqa_logits", "preload", "prepare_weights", "quantize", "quantize_both",
    "register_backend", "rms_norm_quantize", "route", "set_num_sms", "silu_mul_quantize", "stats",
    "version_key",
]  # fmt: skip

_MODULES = {
    "compiler.toolchain": ("version_key",),
    "custom.arguments": ("pack",),
    "custom.builder": ("KernelBuilder",),
    "custom.kernel": ("Kernel",),
    "dispatch.backends": ("Backend", "get_backend", "register_backend"),
    "dispatch.operands": ("Quantized",),
    "runtime": ("explain", "get_num_sms", "preload", "set_num_sms"),
    "weights.prepared": ("PreparedWeights", "prepare_weights"),
}
_SUBMODULES = ("compat", "nn")


def _load(module: str) -> None:
    loaded = importlib.import_module(f"{__name__}.{module}")
    globals().update({name: getattr(loaded, name) for name in _MODULES[module]})


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if any(name in operation.public for operation in catalog.OPERATIONS):
        globals().update(catalog.load_operations())
        return globals()[name]
    for module, names in _MODULES.items():
        if name in names:
            _load(module)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]


# A program that loads an exported graph needs the operators before it names any function.
if sys.modules.get("torch") is not None:
    globals().update(catalog.load_operations())
    _load("dispatch.operands")
    _load("weights.prepared")
