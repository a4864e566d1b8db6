"""`dg-aot bench` and `dg-aot inspect`: the kernel that serves one shape."""

from __future__ import annotations

import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from dg_aot.cli.output import AsJson, print_fields
from dg_aot.compiler.discovery import find_tool
from dg_aot.compiler.render import render_gemm
from dg_aot.errors import CompileError, InputValueError
from dg_aot.plan.config import Config
from dg_aot.plan.problem import OPS, Problem
from dg_aot.store.bundle import embedded_bundle

Size = Annotated[int, typer.Argument(min=1, show_default=False)]


def bench(m: Size, n: Size, k: Size, as_json: AsJson = False) -> None:
    """Time a[M, K] @ b[N, K].T on this GPU, in a CUDA graph, with the weights cold."""
    from dg_aot.ops.control import explain
    from dg_aot.runtime import library, scratch
    from dg_aot.runtime.driver import current_device
    from dg_aot.runtime.loader import find_kernel
    from dg_aot.runtime.tuner import time_kernels

    explain(m, n, k)  # checks the sizes
    device, problem = current_device(), Problem("gemm", m, n, k)
    library.require_support(device)
    if not scratch.fits(problem):
        raise InputValueError("bench takes operands of up to 480 MB each; try smaller sizes")
    kernel, _ = find_kernel(device, problem.signature, device.sms, 0)
    with device.current(), scratch.Scratch(device, [problem]) as memory:
        time_us = time_kernels(device, memory, problem, [kernel])[kernel.config]
    speed = {
        "time_us": round(time_us, 2),
        "tflops": round(2 * m * n * k / time_us / 1e6, 1),
        "tb_per_s": round((m * k + n * k + 2 * m * n) / time_us / 1e6, 2),
    }
    print_fields(asdict(explain(m, n, k)) | speed, as_json)


def inspect(
    m: Size,
    n: Size,
    k: Size,
    op: Annotated[str, typer.Option(help=f"One of {', '.join(OPS)}.")] = "gemm",
    sass: Annotated[bool, typer.Option("--sass", help="Print the disassembly too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the kernel that serves a shape, and what it takes of an SM. It needs no GPU."""
    from dg_aot.ops.control import explain
    from dg_aot.runtime import library

    explanation = explain(m, n, k, op=op)
    config, bundle = Config.parse(explanation.config), embedded_bundle()
    if library.is_embedded(config):
        cubin, resources = bundle.cubin(config.name), bundle.resources(config.name)
    else:
        compiled = library.jit().get(render_gemm(config))
        cubin, resources = compiled.cubin, compiled.resources()
    fields = {
        **asdict(explanation),
        "threads": config.threads,
        **resources._asdict(),
        "math_registers": config.registers[0] if config.registers[1] else resources.registers,
        "smem_bytes": config.smem_bytes,
        "cubin_bytes": len(cubin),
    }
    listing = _disassemble(cubin) if sass else None
    print_fields(fields | ({"sass": listing} if as_json and listing else {}), as_json)
    if listing and not as_json:
        print(listing)


def _disassemble(cubin: bytes) -> str:
    tool = find_tool("nvdisasm")
    with tempfile.TemporaryDirectory(prefix="dg_aot-") as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        done = subprocess.run([tool.path, "--print-code", path], capture_output=True, text=True)
    if done.returncode:
        raise CompileError(f"{tool} could not disassemble the kernel:\n{done.stderr}")
    return done.stdout
