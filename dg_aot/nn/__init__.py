"""Modules with frozen, quantised weights."""

from dg_aot.nn.convert import Report, convert, dequantize
from dg_aot.nn.experts import Experts
from dg_aot.nn.linear import Linear

__all__ = ["Experts", "Linear", "Report", "convert", "dequantize"]
