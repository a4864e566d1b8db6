"""Which layers dg_aot serves. Both plug-ins and `dg-aot plan` ask here.

An obstacle is the reason why a layer stays with the server, or None. This file imports no server.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from dg_aot.formats import ACTIVATIONS, FORMATS, NARROW_BLOCK, PER_ROW, SCALE_BLOCK, WEIGHT_BLOCK
from dg_aot.matmul.problem import K_MULTIPLE, MAX_GROUPS
from dg_aot.tables.models.roles import role_of
from dg_aot.tables.models.tokens import declared_among, described, recipe_of

NOT_FP8 = "not in FP8"
OTHER_FORMAT = "a format that dg_aot lacks"
OTHER_BLOCKS = "scales not for rows, tensors, or 128×128 or 32×32 blocks"
READ_BY_MODEL = "the model reads these weights by itself"
INTERLEAVED = "FP8 experts whose gate and up rows alternate"
SMALL_BLOCK = NARROW_BLOCK, NARROW_BLOCK
SQUARE_BLOCKS = WEIGHT_BLOCK, SMALL_BLOCK
"""With 1×32 blocks our GEMM is slower than a BF16 one at large batches, so those are left."""

_LOAD_FORMATS = (
    "auto", "hf", "pt", "safetensors", "fastsafetensors", "instanttensor", "npcache", "mistral",
    "runai_streamer", "dummy",
)  # fmt: skip
"""The loaders that fill a layer from the checkpoint, and then let it repack its weights."""


class Gating(NamedTuple):
    """The `activation` and `limit` of `moe`."""

    activation: str
    limit: float | None = None


def gating_of(
    activation: str,
    limit: float | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    caps: tuple[float | None, float | None] = (None, None),
) -> Gating | None:
    """None unless `moe` has this very function.

    `alpha` multiplies the sigmoid's argument, `beta` is added to `up`, and `caps` bound the gate
    and `up` softly.
    """
    if not (terms := ACTIVATIONS.get(activation)):
        return None
    given = alpha or 1, beta or 0, *(cap or float("inf") for cap in caps)
    own = 1 if terms.cubic else terms.linear, terms.up_offset, terms.gate_cap, terms.up_cap
    # The servers clamp only in these two, and have no form of the second without a limit.
    has_right_limit = {"silu": True, "swiglu_oai": bool(limit)}.get(activation, not limit)
    if given != own or not has_right_limit:
        return None
    return Gating(activation, float(limit) if limit else None)


def _size_obstacle(multiple: int, widths: Sequence[int], experts: int) -> str | None:
    if any(width % multiple or not width for width in widths):
        return f"K is no multiple of {multiple}"
    return None if 1 <= experts <= MAX_GROUPS else f"not 1 to {MAX_GROUPS} experts"


def weight_obstacle(
    block: Sequence[int | None] | None, *widths: int, experts: int = 1
) -> str | None:
    """For FP8 weights. `widths` are the K of each GEMM, and `PER_ROW` stands for tensors too."""
    if tuple(block or ()) not in (*SQUARE_BLOCKS, PER_ROW):
        return OTHER_BLOCKS
    return _size_obstacle(K_MULTIPLE, widths, experts)


def takes_small_blocks(block: Sequence[int | None], hidden: int, shard: int) -> bool:
    """Whether a rank's share of each expert cuts these blocks, so that their scales are repeated
    for 32×32 ones. The weights stay as they are."""
    is_cut = tuple(block) == WEIGHT_BLOCK and shard % SCALE_BLOCK > 0
    return is_cut and not (hidden | shard) % NARROW_BLOCK


class Verdict(NamedTuple):
    recipe: str | None
    obstacle: str | None

    @property
    def activations(self) -> str:
        """The argument of `prepare_weights`."""
        return "fp8" if FORMATS[str(self.recipe)].token_type.bits == 8 else "float"


def judge_prepared(
    name: str,
    weights: str,
    declared: Collection[str],
    dtype: object,
    *widths: int,
    experts: int = 1,
) -> Verdict:
    """For a layer in MXFP4, INT4, NVFP4 or MXFP8, of a model that declares these formats.

    `weights` is the format of `prepare_weights`, or the description of one that it lacks.
    """
    if not weights.islower():
        return Verdict(None, weights)
    own = declared_among(weights, declared)
    if not (recipe := recipe_of(own, dtype)):
        return Verdict(None, f"{described(own)}, in {str(dtype).removeprefix('torch.')}")
    # Latent attention folds the first into its queries, and the second is a batch of matrices.
    if role_of(name.rpartition(".")[2]) in ("kv_b", "o_a"):
        return Verdict(recipe, READ_BY_MODEL)
    return Verdict(recipe, _size_obstacle(NARROW_BLOCK, widths, experts))


def loading_obstacle(load_format: object, is_offloaded: bool) -> str | None:
    """For prepared weights, which are not the parameters that the server made."""
    name = str(getattr(load_format, "value", load_format))
    if name not in _LOAD_FORMATS:
        return f"the load format {name[:40]}"
    return "weights that are offloaded" if is_offloaded else None
