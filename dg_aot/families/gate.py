"""The gated activation between a feed-forward's two projections."""

from __future__ import annotations

import ctypes
import math
from typing import NamedTuple

from dg_aot.kernel.operands import fields

# Each is x * sigmoid(x * (linear + cubic * x**2)).
_GELU = math.sqrt(8 / math.pi)
ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU, 0.044715 * _GELU)}


class Gate(NamedTuple):
    """`activation(min(gate, limit)) * clamp(up, -limit, limit)`."""

    activation: str = "silu"
    limit: float = math.inf


SILU = Gate()


class GateParams(ctypes.Structure):
    """Mirrors kernels/common/gate.cuh."""

    _fields_ = fields(ctypes.c_float, "linear", "cubic", "limit")

    def set(self, gate: Gate) -> None:
        self.linear, self.cubic = (-x / math.log(2) for x in ACTIVATIONS[gate.activation])
        self.limit = gate.limit
