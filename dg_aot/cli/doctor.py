"""`dg-aot doctor`: what works on this machine, what does not, and the fix."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from dg_aot import settings
from dg_aot.cli.bundle import is_built
from dg_aot.cli.output import AsJson, print_json
from dg_aot.compat.servers.releases import SGLANG, VLLM, Server
from dg_aot.compiler.discovery import TOOLS, find_tool
from dg_aot.compiler.toolchain import version_key
from dg_aot.errors import BundleError, CompileError, DriverError, Error
from dg_aot.store.bundle import embedded_bundle
from dg_aot.store.cache import Cache

# Without these the embedded kernels cannot run. The rest serve shapes outside the table.
_NEEDED = ("settings", "driver", "gpu", "torch", "bundle")


def doctor(
    as_json: AsJson = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="List the places searched for missing tools.")
    ] = False,
) -> None:
    """Check the driver, GPU, torch, compilers, cache and servers. Exit 1 if no GEMM can run."""
    probes: dict[str, Callable[[], str]] = {
        "settings": _settings,
        "driver": _driver,
        "gpu": _gpu,
        "torch": _torch,
        "bundle": _bundle,
        "cache": _cache,
        **{name: partial(_tool, name) for name in TOOLS},
        "version key": _version_key,
        **{server.package: partial(_server, server) for server in _installed_servers()},
    }
    checks = []
    for name, probe in probes.items():
        try:
            works, detail = True, probe()
        except (Error, OSError) as error:
            works, detail = False, str(error)
        checks.append({"name": name, "ok": works, "needed": name in _NEEDED, "detail": detail})
    is_ready = all(check["ok"] for check in checks if check["needed"])
    if as_json:
        print_json({"ready": is_ready, "checks": checks})
    else:
        for check in checks:
            status = "ok" if check["ok"] else "FAILED" if check["needed"] else "optional"
            lines = str(check["detail"]).split("\n")
            detail = ("\n" + " " * 23).join(lines if verbose or check["needed"] else lines[:1])
            print(f"{status:<8}  {check['name']:<11}  {detail}")
        if not verbose and not all(check["ok"] for check in checks if check["name"] in TOOLS):
            print("--verbose lists the places searched for the missing tools.")
        print("Ready for GEMMs on the GPU." if is_ready else "Not ready: fix what FAILED.")
    raise typer.Exit(not is_ready)


def _settings() -> str:
    return (
        f"on a miss: {settings.on_miss()}; compiler: {settings.compiler()}; batch-invariant: "
        f"{settings.batch_invariant()}; routing checked: {settings.check_routing()}"
    )


def _driver() -> str:
    from dg_aot.cuda.driver import driver_version

    major, minor = driver_version()
    return f"CUDA {major}.{minor}, with cuda-bindings {importlib.metadata.version('cuda-bindings')}"


def _gpu() -> str:
    from dg_aot.cuda.driver import current_device, driver_major
    from dg_aot.kernel.loading import require_support

    if driver_major() is None:
        raise DriverError("none can be seen without a driver")
    device = current_device()
    require_support(device)
    return f"{device.name}, {device.sms} SMs"


def _torch() -> str:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise Error(f"cannot be imported ({error}); pip install torch") from None
    if not torch.version.cuda:
        raise Error(f"{torch.__version__} is built for CPUs only; install a build for CUDA")
    if not torch.cuda.is_available():
        raise Error(
            f"{torch.__version__} for CUDA {torch.version.cuda} finds no GPU; install a build "
            "that suits the driver, and check CUDA_VISIBLE_DEVICES"
        )
    return f"{torch.__version__}, for CUDA {torch.version.cuda}"


def _bundle() -> str:
    bundle = embedded_bundle()
    if not is_built(bundle):
        raise BundleError("this checkout's kernels are not built; run: pip install -e .")
    for kernel in bundle.kernels.values():
        kernel.read()
    return f"{len(bundle.kernels)} kernels, tables {bundle.identity}, {bundle.compiler}"


def _cache() -> str:
    cache = Cache()
    if problem := cache.problem():
        raise Error(f"{cache.folder}: {problem}; set DG_AOT_CACHE_DIR to a folder you can write to")
    return str(cache.folder)


def _installed_servers() -> list[Server]:
    return [server for server in (VLLM, SGLANG) if importlib.util.find_spec(server.package)]


def _server(server: Server) -> str:
    """Its version is read without importing it, which takes seconds and may need a GPU."""
    try:
        version = importlib.metadata.version(server.package)
    except importlib.metadata.PackageNotFoundError:
        raise Error("is on the path, but not installed, so its version is unknown") from None
    server.require(version)
    state = "the plug-in is on" if settings.plugin() else "DG_AOT_PLUGIN=1 switches the plug-in on"
    return f"{version} is supported; {state}"


def _version_key() -> str:
    try:
        return version_key()
    except CompileError:
        raise Error(f"needs {settings.compiler()}") from None


def _tool(name: str) -> str:
    from dg_aot.cuda.driver import driver_major

    tool = find_tool(name, driver_major() if name in ("nvrtc", "nvcc") else None)
    return f"{'.'.join(map(str, tool.version))} at {tool.path}"
