"""Which of dg_aot's operations ran, as a letter for each. It sees those in compiled code too.

`N` is a norm that quantises and `n` one that does not. `q` is `quantize`, `g` is `gemm` and `l` is
both in one call. `r` is `route`, and `m` is `moe`.
"""

from dg_aot.ops.gemm.call import _GemmCall
from dg_aot.ops.linear.call import LinearCall
from dg_aot.ops.moe.op import _MoeCall
from dg_aot.ops.norm.call import NormCall
from dg_aot.ops.quantize.call import _QuantizeCall
from dg_aot.ops.route.call import RouteCall

_LETTERS = {
    NormCall: "n", _QuantizeCall: "q", _GemmCall: "g", LinearCall: "l", RouteCall: "r",
    _MoeCall: "m",
}  # fmt: skip


def record(write):
    for kind, letter in _LETTERS.items():

        def run(call, *operands, letter=letter, own=kind.run):
            write(letter.upper() if letter == "n" and call._quantizes else letter)
            return own(call, *operands)

        kind.run = run
