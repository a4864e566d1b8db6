"""A GEMM's launch whose tokens are 16-bit floats."""

from __future__ import annotations

from dg_aot.cuda.driver import Device
from dg_aot.cuda.module import Module
from dg_aot.families.gemm.config import Config
from dg_aot.families.gemm.launch import GemmLaunch, Operand
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.linear.spec import LINEAR_SYMBOL, LinearParams, linear_spec
from dg_aot.families.modules import module_of
from dg_aot.families.operands import FloatType


class LinearLaunch(GemmLaunch):
    """`start` takes contiguous floats, aligned to 16 bytes, as `a`, and ignores `a_scale`."""

    symbol, params_type = LINEAR_SYMBOL, LinearParams

    def __init__(
        self,
        config: Config,
        device: Device,
        layout: GemmLayout,
        sms: int,
        x_type: FloatType,
        pow2_scales: bool,
        module: Module | None = None,
    ) -> None:
        module = module or module_of(linear_spec(config).name, device.gpu.arch)
        super().__init__(config, device, layout, sms, module)
        params = self._params
        params.k, params.x_type, params.pow2_scales = layout.problem.k, x_type, pow2_scales

    def point_at(self, address: int) -> None:
        self._params.x = address

    def _patch_tokens(self, layout: GemmLayout) -> list[Operand]:
        return [self]
