"""This process's kernels of every family: from the bundle, or else compiled through the cache."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

from dg_aot.activity import log, warn_once
from dg_aot.catalog import spec_named
from dg_aot.compiler.discovery import UPGRADE_COMPILER
from dg_aot.compiler.own_source import IN_CHECKOUT
from dg_aot.compiler.toolchain import find_compiler
from dg_aot.cuda.driver import Device, driver_major
from dg_aot.cuda.geometry import Geometry
from dg_aot.cuda.launch import Dependent, Launch, StructArgument
from dg_aot.cuda.module import Module
from dg_aot.errors import CompileError, DriverError, InputValueError
from dg_aot.gpus import HOPPER
from dg_aot.kernel.spec import KernelSpec
from dg_aot.store.bundle import Embedded, embedded_bundle, warn_of_unbuilt_kernels
from dg_aot.store.cache import Cache
from dg_aot.store.cubins import Cubins

_modules: dict[tuple[str, str], Module] = {}


def require_support(device: Device) -> None:
    if device.gpu.arch != HOPPER:
        raise DriverError(
            f"cuda:{device.index} is an {device.name} with compute capability "
            f"{device.capability[0]}.{device.capability[1]}, but dg_aot's kernels need a Hopper "
            "GPU (9.0: H100, H200, H20, H800)"
        )
    bundle, major = embedded_bundle(), driver_major()
    if major is not None and bundle.cuda_major > major:
        raise DriverError(
            f"the embedded kernels were built with {bundle.compiler}, but the driver supports only "
            f"CUDA {major}; update it, or build the wheel without DG_AOT_COMPILER=nvcc"
        )


def jit() -> Cubins:
    return Cubins(find_compiler(None, driver_major()), Cache())


@cache
def embedded_kernel(name: str, arch: str) -> Embedded | None:
    """In a checkout, only while nothing that it is made from has changed."""
    kernel = embedded_bundle().kernels.get((arch, name))
    if kernel and IN_CHECKOUT and not _is_current(kernel, arch):
        warn_of_unbuilt_kernels()
        return None
    return kernel


def _is_current(kernel: Embedded, arch: str) -> bool:
    try:
        return kernel.is_made_from(spec_named(kernel.name).source(arch))
    except InputValueError:  # the checkout no longer has it
        return False


def embedded_names(arch: str) -> list[str]:
    names = (name for built_for, name in embedded_bundle().kernels if built_for == arch)
    return [name for name in names if embedded_kernel(name, arch)]


def module_of(name: str, arch: str) -> Module:
    if (arch, name) not in _modules:
        if kernel := embedded_kernel(name, arch):
            cubin = kernel.read()
        else:
            compiled = jit().get(spec_named(name).source(arch))
            if defect := compiled.defect():
                raise CompileError(f"with this compiler {name} would be slow: {defect}")
            cubin = compiled.cubin
        _modules.setdefault((arch, name), Module(cubin))
    return _modules[arch, name]


def plain_launch(
    spec: KernelSpec,
    symbol: str,
    device: Device,
    dependent: Dependent = Dependent.ALWAYS,
    threads: int = 0,
) -> tuple[Launch, Any]:
    """A launch of one CTA with no cluster, and its argument."""
    function = module_of(spec.name, device.gpu.arch).function(device, symbol)
    argument = StructArgument(spec.entry_points[symbol])
    geometry = Geometry((1, 1, 1), (threads or spec.threads, 1, 1), spec.smem_bytes)
    return Launch(function, geometry, argument, dependent), argument.value


def compile_usable(specs: Iterable[KernelSpec], arch: str) -> set[str]:
    """Compiles in parallel what is missing. Returns the names of all but those that fail to
    compile or would be slow."""
    usable, sources = set(), {}
    for spec in specs:
        if (arch, spec.name) in _modules or embedded_kernel(spec.name, arch):
            usable.add(spec.name)
        else:
            sources[spec.name] = spec.source(arch)
    for name, compiled in jit().get_many(sources) if sources else ():
        if isinstance(compiled, CompileError):
            warn_once("dropped", f"tuning leaves out {name}: {compiled}")
        elif defect := compiled.defect():
            log.info("dropping %s: %s", name, defect)
            if (tool := jit().compiler.tool).is_dated:
                cause = f"with {tool} {defect}; {UPGRADE_COMPILER}"
                warn_once("dropped", f"tuning leaves out {name}: {cause}")
        else:
            _modules.setdefault((arch, name), Module(compiled.cubin))
            usable.add(name)
    return usable


def load_embedded(device: Device) -> None:
    require_support(device)
    for spec in map(spec_named, embedded_names(device.gpu.arch)):
        for symbol in spec.entry_points:
            function = module_of(spec.name, device.gpu.arch).function(device, symbol)
            function.grant_smem(spec.smem_bytes)
