"""`dg-aot bench` and `dg-aot inspect`: one kernel's time, and what it takes of an SM."""

from __future__ import annotations

import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from dg_aot.catalog import spec_named
from dg_aot.cli.output import AsJson, print_fields
from dg_aot.compiler.discovery import find_tool
from dg_aot.errors import CompileError, InputValueError
from dg_aot.formats import DEFAULT, FORMATS
from dg_aot.gpus import HOPPER
from dg_aot.matmul.problem import OPS, Problem

Size = Annotated[int, typer.Argument(min=1, show_default=False)]
OptionalSize = Annotated[int | None, typer.Argument(min=1, show_default=False)]
RecipeName = Annotated[str, typer.Option("--recipe", help=f"One of {', '.join(FORMATS)}.")]


def _checked(recipe: str) -> str:
    if recipe not in FORMATS:
        raise InputValueError(f"--recipe is {recipe!r}, but must be one of {', '.join(FORMATS)}")
    return recipe


def bench(m: Size, n: Size, k: Size, recipe: RecipeName = DEFAULT, as_json: AsJson = False) -> None:
    """Time a[M, K] @ b[N, K].T on this GPU, in a CUDA graph, with the weights cold."""
    from dg_aot.cuda.driver import current_device
    from dg_aot.kernel.loading import require_support
    from dg_aot.runtime import explain
    from dg_aot.tuning import scratch
    from dg_aot.tuning.lookup import find_config
    from dg_aot.tuning.measure import time_kernels

    explain(m, n, k, format=_checked(recipe))  # checks the sizes
    device, problem = current_device(), Problem("gemm", m, n, k, recipe=recipe)
    require_support(device)
    if not scratch.fits(problem):
        raise InputValueError("bench takes operands of up to 480 MB each; try smaller sizes")
    config, _ = find_config(device, problem.signature, device.sms, 0)
    with device.current(), scratch.Scratch(device, [problem]) as memory:
        time_us = time_kernels(device, memory, problem, [config])[config]
    read_bytes = problem.format.token_bytes(m * k) + problem.format.weight_bytes(n * k)
    speed = {
        "time_us": round(time_us, 2),
        "tflops": round(2 * m * n * k / time_us / 1e6, 1),
        "tb_per_s": round((read_bytes + 2 * m * n) / time_us / 1e6, 2),
    }
    print_fields(asdict(explain(m, n, k, format=_checked(recipe))) | speed, as_json)


def inspect(
    m: OptionalSize = None,
    n: OptionalSize = None,
    k: OptionalSize = None,
    op: Annotated[str, typer.Option(help=f"One of {', '.join(OPS)}.")] = "gemm",
    recipe: RecipeName = DEFAULT,
    kernel: Annotated[str, typer.Option(help="A kernel's name, in place of M, N and K.")] = "",
    sass: Annotated[bool, typer.Option("--sass", help="Print the disassembly too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the kernel that serves a shape, and what it takes of an SM. It needs no GPU."""
    from dg_aot.kernel.loading import embedded_kernel, jit
    from dg_aot.runtime import explain

    fields: dict[str, object] = {"kernel": kernel}
    if m and n and k and not kernel:
        explanation = explain(m, n, k, op=op, format=_checked(recipe))
        fields, kernel = asdict(explanation), explanation.config
    elif not kernel:
        raise InputValueError("Missing argument: give M, N and K, or --kernel")
    elif m:
        raise InputValueError("give M, N and K, or --kernel, but not both")
    spec = spec_named(kernel)
    if embedded := embedded_kernel(spec, HOPPER):
        cubin, resources = embedded.read(), embedded.resources
    else:
        compiled = jit().get(spec.source(HOPPER))
        cubin, resources = compiled.cubin, compiled.resources()
    fields |= {
        "threads": spec.threads,
        **resources._asdict(),
        "math_registers": spec.math_registers or resources.registers,
        "smem_bytes": spec.smem_bytes,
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
