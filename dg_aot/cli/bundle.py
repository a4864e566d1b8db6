"""`dg-aot list` and `dg-aot verify`: the kernels inside the wheel."""

from __future__ import annotations

import itertools
import os
from typing import Any

import typer

from dg_aot.catalog import OPERATIONS, spec_named
from dg_aot.cli.output import AsJson, m_ranges, print_json, print_rows, range_text, recipe_field
from dg_aot.errors import BundleError, DriverError
from dg_aot.matmul.problem import step_tops
from dg_aot.matmul.sm90.space import generic_configs
from dg_aot.store.bundle import Bundle, embedded_bundle
from dg_aot.tables.embedded import embedded_steps


def list_kernels(as_json: AsJson = False) -> None:
    """List the embedded kernels by the shapes that they serve."""
    bundle = embedded_bundle()
    sizes = {kernel.name: len(kernel.read()) for kernel in bundle.kernels.values()}
    generic_names = [config.name for config in generic_configs() if config.name in sizes]
    entries: list[dict[str, Any]] = []
    runs = itertools.groupby(embedded_steps(), lambda each: (each[0].without_m, *each[1:]))
    for ((op, n, k, recipe), name, gpu), steps in runs:
        for m_from, m_to in m_ranges((step.m_bucket for step, _, _ in steps), step_tops(op)):
            entry = {
                "op": op,
                "n": n,
                "k": k,
                "m_from": m_from,
                "m_to": m_to,
                **recipe_field(recipe),
            }
            entry |= {"config": name or None, "tuned_on": gpu and gpu.name}
            entries.append(entry | {"size_bytes": sizes.get(name, 0)})
    if as_json:
        header = {"tables": bundle.identity, "compiler": bundle.compiler, "kernels": sizes}
        print_json(header | {"generic": generic_names, "entries": entries})
        return
    rows = [
        (
            *(entry[key] for key in ("op", "n", "k")),
            range_text((entry["m_from"], entry["m_to"])),
            entry["config"] or "any embedded",
            f"tuned on {entry['tuned_on']}" if entry["tuned_on"] else "estimated",
            entry["size_bytes"],
        )
        for entry in entries
    ]
    generic = [("generic", "any", "any", "any", name, "", sizes[name]) for name in generic_names]
    print_rows([("op", "n", "k", "m", "config", "pick", "bytes"), *rows, *generic])
    print(f"{len(sizes)} kernels, built with {bundle.compiler} from tables {bundle.identity}")


def verify(as_json: AsJson = False) -> None:
    """Check each embedded kernel's checksum and, on a GPU, its results. Exit 1 if one fails."""
    bundle = embedded_bundle()
    if not is_built(bundle):
        raise BundleError("this checkout has no kernels to verify; build them: pip install -e .")
    failures = _damaged(bundle)
    gpu, not_run = None, "some are damaged"
    if not failures:
        from dg_aot.cuda.driver import current_device
        from dg_aot.kernel.loading import embedded_specs, require_support

        try:
            device = current_device()
            require_support(device)
        except DriverError as error:
            not_run = str(error)
        else:
            gpu = device.name
            os.environ["DG_AOT_ON_MISS"] = "generic"  # the trials' shapes are not worth tuning
            for operation in OPERATIONS:
                specs = embedded_specs(operation.kernels.spec_named, device.gpu.arch)
                failures |= operation.trials.wrong_kernels(device, [spec.name for spec in specs])
    if as_json:
        print_json({"kernels": len(bundle.kernels), "run_on": gpu, "failures": failures})
    else:
        print_rows(("FAILED", name, cause) for name, cause in failures.items())
        total = len(bundle.kernels)
        also = f", and the reference on {gpu}" if gpu else ""
        print(f"{total - len(failures)} of {total} kernels match their checksums{also}")
        if not gpu:
            print(f"None was run: {not_run}")
    raise typer.Exit(bool(failures))


def is_built(bundle: Bundle) -> bool:
    """False in a checkout that has no kernels, or has changed since it built them."""
    from dg_aot.kernel.loading import embedded_specs

    archs = {arch for arch, _ in bundle.kernels}
    return 0 < len(bundle.kernels) == sum(len(embedded_specs(spec_named, arch)) for arch in archs)


def _damaged(bundle: Bundle) -> dict[str, str]:
    failures = {}
    for kernel in bundle.kernels.values():
        try:
            kernel.read()
        except BundleError as error:
            failures[kernel.name] = str(error)
    return failures
