"""This process's kernels: from the bundle, or else compiled through the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from dg_aot.activity import log, warn_once
from dg_aot.compiler.own_source import IN_CHECKOUT
from dg_aot.compiler.toolchain import find_compiler
from dg_aot.cuda.driver import Device, driver_major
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
def embedded_kernel(spec: KernelSpec, arch: str) -> Embedded | None:
    """The bundle's kernel. In a checkout it counts only while its source has not changed."""
    kernel = embedded_bundle().kernels.get((arch, spec.name))
    if kernel and IN_CHECKOUT and not kernel.is_made_from(spec.source(arch)):
        warn_of_unbuilt_kernels()
        return None
    return kernel


def embedded_specs(spec_named: Callable[[str], KernelSpec | None], arch: str) -> list[KernelSpec]:
    """The bundle's up-to-date kernels, among those that `spec_named` knows."""
    specs = []
    for built_for, name in embedded_bundle().kernels:
        try:
            spec = spec_named(name) if built_for == arch else None
        except InputValueError:  # a checkout no longer has it
            warn_of_unbuilt_kernels()
            continue
        if spec and embedded_kernel(spec, arch):
            specs.append(spec)
    return specs


def module_of(spec: KernelSpec, arch: str) -> Module:
    if (arch, name := spec.name) not in _modules:
        if kernel := embedded_kernel(spec, arch):
            cubin = kernel.read()
        else:
            compiled = jit().get(spec.source(arch))
            if defect := compiled.defect():
                raise CompileError(f"with this compiler {name} would be slow: {defect}")
            cubin = compiled.cubin
        _modules.setdefault((arch, name), Module(cubin))
    return _modules[arch, name]


def compile_usable(specs: Iterable[KernelSpec], arch: str) -> set[str]:
    """Compiles in parallel what is missing. Returns the names of all but those that fail to
    compile or would be slow."""
    usable, sources = set(), {}
    for spec in specs:
        if (arch, spec.name) in _modules or embedded_kernel(spec, arch):
            usable.add(spec.name)
        else:
            sources[spec.name] = spec.source(arch)
    for name, compiled in jit().get_many(sources) if sources else ():
        if isinstance(compiled, CompileError):
            warn_once("dropped", f"tuning leaves out {name}: {compiled}")
        elif defect := compiled.defect():
            log.info("dropping %s: %s", name, defect)
        else:
            _modules.setdefault((arch, name), Module(compiled.cubin))
            usable.add(name)
    return usable
