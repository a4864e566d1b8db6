"""The formats in which the servers' methods hold a checkpoint's weights."""

from __future__ import annotations

from typing import Any, NamedTuple

from dg_aot import formats
from dg_aot.tables.models import tokens


class Stored(NamedTuple):
    format: str
    """As `prepare_weights` names it, or the description of a format that it lacks."""
    group: int
    """The values of a row that share a scale."""


MXFP4 = Stored(formats.MXFP4.name, formats.NARROW_BLOCK)
MXFP8 = Stored(formats.MXFP8.name, formats.NARROW_BLOCK)
NVFP4 = Stored(tokens.NVFP4, 16)


def integers(bits: int, is_symmetric: bool, group: Any, order: object) -> Stored:
    """For the settings of compressed-tensors."""
    return Stored(tokens.integer_weights(bits, is_symmetric, group, order), group)
