"""Routings that break a rule, each with the message that names it."""

import dg_aot
from support import Guarded, operand, weight

BAD_ROUTINGS = [
    ("masked", [3, 257, 1], r"masked_m\[1\] is 257"),
    ("masked", [3, 2, -1], r"masked_m\[2\] is -1"),
    ("masked", [2**40, -(2**40), 0], r"masked_m\[0\]"),
    ("grouped", [200, 100, 256], r"offsets\[1\] is 100"),
    ("grouped", [3, 1, 252], r"offsets\[1\] is 1,.*running sum"),
    ("grouped", [100, 200, 2**31 + 5], r"offsets\[2\]"),
    ("grouped", [-7, 256, 256], r"offsets\[0\] is -7"),
    ("grouped", [1, 100, 200, 256], r"offsets\[0\] is 1"),
    ("k_grouped", [200, 100, 256], r"offsets\[1\] is 100"),
    ("k_grouped", [0, 0, 257], r"offsets\[2\] is 257"),
    ("k_grouped", [1, 100, 200, 256], r"offsets\[0\] is 1"),
    ("contiguous", [0] * 128 + [3] * 128, r"m_indices\[128\] is 3"),
    ("contiguous", [-2] * 128 + [2**33] * 128, r"m_indices\[0\] is -2"),
    ("contiguous", [0] * 100 + [1] * 156, r"m_indices\[100\] is 1.*pad"),
    ("contiguous", [2] * 192 + [1] * 64, r"m_indices\[192\] is 1.*expert 2"),
]


def routed_call(op):
    """A function of the routing, and its output, which starts as sevens."""
    rows = (256,) if op in ("grouped", "contiguous") else (3, 256)
    a, b, guarded = operand(*rows, 256), weight(3, 136, 256), Guarded((*rows, 136))
    if op == "k_grouped":
        a, b = operand(256, 256), operand(136, 256)
    guarded.out.fill_(7)
    function, hint = getattr(dg_aot, f"{op}_gemm"), (16,) if op == "masked" else ()
    return lambda routing: function(a, b, routing, *hint, out=guarded.out), guarded
