"""This process's kernels: from the bundle, or else compiled through the disk cache."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

from dg_aot.activity import log
from dg_aot.compiler.render import render_gemm, render_quantize
from dg_aot.compiler.toolchain import find_compiler
from dg_aot.errors import CompileError, DriverError
from dg_aot.plan.config import Config
from dg_aot.runtime.driver import Device, driver_major
from dg_aot.runtime.gemm_launch import GemmKernel
from dg_aot.runtime.launch import OwnKernel
from dg_aot.runtime.quantize import Conversion
from dg_aot.store.bundle import QUANTIZE, embedded_bundle
from dg_aot.store.cache import Cache
from dg_aot.store.cubins import Cubins

_gemm_kernels: dict[Config, GemmKernel] = {}


def require_support(device: Device) -> None:
    device.require_hopper()
    bundle, major = embedded_bundle(), driver_major()
    if major is not None and bundle.cuda_major > major:
        raise DriverError(
            f"the embedded kernels were built with {bundle.compiler}, but the driver supports only "
            f"CUDA {major}; update it, or build the wheel without DG_AOT_COMPILER=nvcc"
        )


def jit() -> Cubins:
    return Cubins(find_compiler(None, driver_major()), Cache())


def is_embedded(config: Config) -> bool:
    return config.name in embedded_bundle().checksums


def gemm_kernel(config: Config) -> GemmKernel:
    if config not in _gemm_kernels:
        if is_embedded(config):
            cubin = embedded_bundle().cubin(config.name)
        else:
            compiled = jit().get(render_gemm(config))
            if defect := compiled.defect():
                raise CompileError(f"with this compiler {config} would be slow: {defect}")
            cubin = compiled.cubin
        _gemm_kernels.setdefault(config, GemmKernel(config, cubin))
    return _gemm_kernels[config]


def gemm_kernels(configs: Iterable[Config]) -> Iterator[GemmKernel]:
    """Compiles in parallel, and leaves out what fails to compile or would be slow."""
    sources = {}
    for config in configs:
        if config in _gemm_kernels or is_embedded(config):
            yield gemm_kernel(config)
        else:
            sources[config] = render_gemm(config)
    for config, compiled in jit().get_many(sources) if sources else ():
        if isinstance(compiled, CompileError):
            log.info("dropping %s: %s", config, compiled)
        elif defect := compiled.defect():
            log.info("dropping %s: %s", config, defect)
        else:
            yield _gemm_kernels.setdefault(config, GemmKernel(config, compiled.cubin))


@cache
def small_kernel(symbol: str) -> OwnKernel:
    """One of those in kernels/quantize.cu."""
    bundle = embedded_bundle()
    cubin = bundle.cubin(QUANTIZE) if bundle.checksums else jit().get(render_quantize()).cubin
    return OwnKernel(cubin, symbol)


def load_embedded(device: Device) -> None:
    require_support(device)
    for conversion in Conversion:
        small_kernel(conversion.symbol).function(device)
    for config in embedded_bundle().configs:
        kernel = gemm_kernel(config)
        kernel.function(device).admit(kernel.geometry(config.cluster_size))
