"""Shape tables: the GEMMs that a wheel is built for."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dg_aot.errors import TableError
from dg_aot.formats import (
    BF16,
    DEFAULT,
    FLOAT_TOKEN_FORMATS,
    FORMATS,
    FP16,
    INT4_FP8,
    MXFP4,
    MXFP4_BY_TOKENS,
    ROWS_FOR_TOKEN_SCALES,
    ROWWISE,
    Format,
    Packing,
)
from dg_aot.matmul.problem import K_MULTIPLE, M_BUCKETS, MAX_SIZE, OPS, Signature, bucket_of
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.tables.reader import Section, quoted

VERSION = 1
MOE_OPS = ("moe", "moe_down")
RECIPES = FORMATS | {INT4_FP8.name: INT4_FP8}
"""What a table or `explain` may name."""
_OUT_DTYPES = ("bfloat16", "float16", "float32")


class Shape(NamedTuple):
    op: str
    n: int
    k: int
    m_buckets: tuple[int, ...] = M_BUCKETS
    name: str = ""
    recipe: str = DEFAULT

    def signatures(self) -> list[Signature]:
        least = ROW_LAYOUTS[self.op].row_multiple  # padding gives a group no fewer rows
        buckets = sorted({max(bucket, least) for bucket in self.m_buckets})
        gemms = [self[:3], *([("moe_down", self.k, self.n // 2)] if self.op == "moe" else [])]
        return [
            Signature(*gemm, bucket, recipe)
            for gemm in gemms
            for bucket in buckets
            for recipe in dict.fromkeys(
                kernels_recipe(gemm[0], self.recipe, m) for m in (0, bucket)
            )
        ]


def kernels_recipe(op: str, recipe: str, rows: int = 0) -> str:
    """The recipe of the kernels on which this operation runs such weights.

    `rows` are each expert's, where `moe` is free to choose its tokens' scales by them.
    """
    if op in MOE_OPS and recipe == MXFP4.name and rows >= ROWS_FOR_TOKEN_SCALES:
        return MXFP4_BY_TOKENS.name
    own = FORMATS[recipe]
    return (own.in_moe_down if op == "moe_down" else own.in_moe).name if op in MOE_OPS else recipe


def toml_files(folder: Path) -> list[Path]:
    """The `.toml` files directly inside `folder`, but for hidden ones."""
    try:
        files = sorted(folder.iterdir())
    except OSError as error:
        raise TableError(f"{folder}: cannot be read: {error.strerror}") from None
    return [f for f in files if f.suffix.lower() == ".toml" and not f.name.startswith(".")]


def shapes_in(document: Section) -> list[Shape]:
    document.allow("version", "shape", "tuned")
    document.require_version(VERSION)
    return merged(map(_shape, document.entries("shape")))


def operation_and_sizes(entry: Section) -> tuple[str, int, int]:
    op, n, k = entry.choice("op", OPS), entry.integer("n"), entry.integer("k")
    if max(n, k) > MAX_SIZE:
        entry.fail(f"n is {n} and k is {k}, but neither may pass {MAX_SIZE}")
    if k % K_MULTIPLE:
        entry.fail(f"k is {k}, but must be a multiple of {K_MULTIPLE}")
    if n % (multiple := ROW_LAYOUTS[op].n_multiple):
        entry.fail(
            f"n is {n}, but must be a multiple of {multiple}: it counts gate and up together"
        )
    return op, n, k


def recipe_in(entry: Section, op: str, k: int) -> tuple[str, str]:
    """The operation and the recipe that the entry stands for. `tensor` reads as `row`, whose
    kernels also take one scale for a tensor."""
    recipe = entry.choice("recipe", (*RECIPES, "tensor"))
    named = ROWWISE if recipe == "tensor" else RECIPES[recipe]
    if k % (multiple := k_multiple(named)):
        entry.fail(f"k is {k}, but the recipe {named} needs a multiple of {multiple}")
    return as_run(op, named)


def as_run(op: str, format: Format) -> tuple[str, str]:
    """The operation and the recipe that run, which differ only for INT4 with FP8 tokens."""
    if format != INT4_FP8:
        return op, format.name
    wide = FLOAT_TOKEN_FORMATS["int4", BF16 if op in MOE_OPS else FP16]
    return "gemm" if op == "gated" else op, wide.name


def k_multiple(format: Format) -> int:
    """The MXFP8 kernels also run `moe` on plain rows, so only fragments ask for whole groups."""
    return K_MULTIPLE if format.packing is Packing.PLAIN else format.least_group


def _shape(entry: Section) -> Shape:
    entry.allow("name", "op", "n", "k", "m", "recipe", "out_dtype")
    entry.choice("out_dtype", _OUT_DTYPES)  # every kernel writes all three
    rows = entry.get("m", list(M_BUCKETS))
    if rows == []:
        entry.fail("m is empty; list batch sizes, or leave it out to get all")
    sizes = (entry.as_integer("m", m) for m in (rows if isinstance(rows, list) else [rows]))
    buckets = tuple(sorted(set(map(bucket_of, sizes))))
    op, n, k = operation_and_sizes(entry)
    op, recipe = recipe_in(entry, op, k)
    return Shape(op, n, k, buckets, entry.text("name", ""), recipe)


def merged(shapes: Iterable[Shape]) -> list[Shape]:
    """Joins entries of one operation, size and recipe, under the first one's name."""
    known: dict[tuple[object, ...], Shape] = {}
    for shape in shapes:
        first = known.setdefault(key := (*shape[:3], shape.recipe), shape)
        buckets = tuple(sorted({*first.m_buckets, *shape.m_buckets}))
        known[key] = first._replace(m_buckets=buckets)
    return list(known.values())


def format_table(shapes: Iterable[Shape]) -> str:
    lines = [f"version = {VERSION}"]
    for shape in shapes:
        lines += ["", "[[shape]]"]
        if shape.name:
            lines.append(f"name = {quoted(shape.name)}")
        if shape.op != "gemm":
            lines.append(f'op = "{shape.op}"')
        if shape.recipe != DEFAULT:
            lines.append(f'recipe = "{shape.recipe}"')
        lines += [f"n = {shape.n}", f"k = {shape.k}"]
        if shape.m_buckets != M_BUCKETS:
            lines.append(f"m = {list(shape.m_buckets)}")
    return "\n".join(lines) + "\n"
