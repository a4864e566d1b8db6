"""A GEMM's launch whose tokens are 16-bit floats."""

from __future__ import annotations

from dg_aot.cuda.driver import Device
from dg_aot.kernel.operands import FloatType
from dg_aot.matmul.launch import AddressSlot, GemmLaunch, TokenPointer
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.sm90.config import Config
from dg_aot.ops.linear.spec import linear_spec


class LinearLaunch(GemmLaunch):
    """A GEMM that quantises its tokens. `start` takes contiguous floats, aligned to 16 bytes, as
    `a`, and ignores `a_scale`."""

    spec_of = staticmethod(linear_spec)

    def __init__(
        self,
        config: Config,
        device: Device,
        layout: GemmLayout,
        sms: int,
        x_type: FloatType,
        pow2_scales: bool,
    ) -> None:
        super().__init__(config, device, layout, sms)
        self._tokens = TokenPointer(tokens := self._params.tokens, layout.problem.k)
        tokens.row_bytes, tokens.type, tokens.pow2_scales = 2 * tokens.k, x_type, pow2_scales

    def _patch_tokens(self, layout: GemmLayout) -> list[AddressSlot]:
        return [self._tokens]
