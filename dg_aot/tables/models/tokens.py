"""The tokens that a checkpoint declares for its weights, and the recipe that then runs them.

A declared format is a recipe's name, such as `mxfp4` with FP8 tokens or `mxfp4-bf16` with 16-bit
ones. dg_aot may have no such recipe.
"""

from __future__ import annotations

from collections.abc import Collection

from dg_aot import settings
from dg_aot.formats import FORMATS

INT4, NVFP4 = "int4", "nvfp4"
QUANTISED_INT4 = "INT4 with quantised tokens"
INT4_GROUPS = 32, 64, 128
_FLOATS = "-bf16"
_FLOAT_TYPES = {"bfloat16": "bf16", "float16": "fp16"}


def with_floats(weights: str) -> str:
    return weights + _FLOATS


def weights_of(declared: str) -> str:
    return declared.removesuffix(_FLOATS)


def declared_among(weights: str, formats: Collection[str]) -> str:
    """The declared format of a layer with these weights, in a model with these formats.

    Where the model has the weights with both kinds of tokens, the exact kind wins. Where it does
    not name them at all, only 8-bit weights get FP8 tokens.
    """
    is_wide = weights in FORMATS and FORMATS[weights].value_type.bits == 8
    has_fp8 = (weights in formats or is_wide) and with_floats(weights) not in formats
    return weights if has_fp8 else with_floats(weights)


def recipe_of(declared: str, dtype: object) -> str | None:
    """The recipe in a model of this float type, or None if dg_aot has none."""
    weights = FORMATS.get(weights_of(declared))
    if weights and weights.is_prepared and settings.activations() == "fp8":
        return weights.name
    if declared.endswith(_FLOATS):
        kind = _FLOAT_TYPES.get(str(dtype).removeprefix("torch."))
        declared = f"{weights_of(declared)}-{kind}"
    return declared if declared in FORMATS else None


def described(declared: str) -> str:
    """For a message."""
    if not declared.endswith(_FLOATS):
        return declared
    weights = weights_of(declared)
    is_plain = weights in FORMATS and not FORMATS[weights].is_prepared
    return f"{'FP8' if is_plain else weights.upper()} with tokens that are not quantised"


def integer_weights(bits: object, is_symmetric: object, group: object, order: object) -> str:
    """`INT4` for the compressed-tensors settings that dg_aot takes, and else their description."""
    if str(bits) != "4":
        return f"INT{bits}"
    if not is_symmetric:
        return "INT4 with zero points"
    if str(getattr(order, "value", order)).lower() in ("group", "dynamic", "true"):
        return "INT4 with reordered groups"
    return INT4 if group in INT4_GROUPS else "INT4 in groups other than 32, 64 and 128"
