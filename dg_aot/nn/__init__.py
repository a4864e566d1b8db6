"""Modules with frozen, quantised weights."""

from dg_aot.nn.convert import convert, dequantize, from_pretrained
from dg_aot.nn.experts import Experts
from dg_aot.nn.linear import Linear
from dg_aot.nn.plan import Report

__all__ = ["Experts", "Linear", "Report", "convert", "dequantize", "from_pretrained"]
