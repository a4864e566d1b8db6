"""The tables inside the wheel: which config serves each step of M, on which GPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from dg_aot.formats import FORMATS
from dg_aot.gpus import H100, Gpu
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.matmul.sm90.config import Config
from dg_aot.store.bundle import embedded_bundle
from dg_aot.tables.shapes import MOE_OPS, kernels_recipe

Picks = Mapping[Gpu | None, Mapping[Signature, Config | None]]
"""A table for each tuned GPU, and last, under None, the steps that are not tuned. Those have the
cost model's pick for an H100, or None to have it pick among the embedded kernels at run time."""


class Pick(NamedTuple):
    signature: Signature
    config: Config
    tuned_on: Gpu | None


def for_the_index(picks: Picks) -> list[Any]:
    """The picks as JSON holds them, so that a process can search them without building anything."""
    tables = []
    for gpu, configs in picks.items():
        shapes: dict[str, dict[int, str]] = {}
        for signature in sorted(configs, key=lambda step: step.order):
            name = str(configs[signature] or "")
            shapes.setdefault(_key(signature), {})[signature.m_bucket] = name
        tables.append([gpu, shapes])
    return tables


def is_in_tables(signature: Signature) -> bool:
    key, top = _key(signature), str(signature.m_bucket)
    return any(top in shapes.get(key, ()) for _, shapes in _tables())


def is_tuned(signature: Signature, gpu: Gpu) -> bool:
    """Whether the tables have a timed pick for such a GPU. A `gemm`'s also serves `gated`."""
    layout = ROW_LAYOUTS[signature.op]
    ops = signature.op, *[layout.plain_op] * layout.is_dense
    picks = (embedded_pick(signature._replace(op=op), gpu) for op in ops)
    return any(pick and pick.tuned_on for pick in picks)


def is_covered(signature: Signature) -> bool:
    """Whether the tables list the signature, or the plain operation on weights that it serves."""
    plain_op, recipes = ROW_LAYOUTS[signature.op].plain_op, [signature.recipe]
    if signature.op in MOE_OPS:
        op, _, _, rows, recipe = signature
        served = itertools.product(FORMATS, (0, rows))
        recipes = [name for name, m in served if kernels_recipe(op, name, m) == recipe]
    plain = (signature._replace(op=plain_op, recipe=recipe) for recipe in recipes)
    return is_in_tables(signature) or any(map(is_in_tables, plain))


def embedded_pick(signature: Signature, gpu: Gpu) -> Pick | None:
    """The entry for this model of GPU, or else for one that differs only in its name."""
    alike = [p for p in picks_for(signature) if (p.tuned_on or H100)[1:] == gpu[1:]]
    return next((pick for pick in alike if pick.tuned_on == gpu), alike[0] if alike else None)


def embedded_steps() -> Iterator[tuple[Signature, str, Gpu | None]]:
    """Each entry of `Picks`, with its config's name. That is empty where it has none."""
    for gpu, shapes in _tables():
        for key, steps in shapes.items():
            op, n, k, recipe = key.split()
            for top, name in steps.items():
                yield Signature(op, int(n), int(k), int(top), recipe), name, gpu


def picks_for(signature: Signature) -> list[Pick]:
    key, top = _key(signature), str(signature.m_bucket)
    return [
        Pick(signature, Config.parse(shapes[key][top]), gpu)
        for gpu, shapes in _tables()
        if shapes.get(key, {}).get(top)
    ]


@cache
def _tables() -> list[tuple[Gpu | None, dict[str, dict[str, str]]]]:
    return [(gpu and Gpu(*gpu), shapes) for gpu, shapes in embedded_bundle().tables]


def _key(signature: Signature) -> str:
    return " ".join(map(str, signature.without_m))
