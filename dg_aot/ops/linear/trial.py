"""Runs the GEMMs that quantise their tokens against the reference."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.dispatch.trials import TOLERANCE, Sample, relative_error, uneven
from dg_aot.formats import WEIGHT_BLOCK
from dg_aot.matmul.sm90.config import Config
from dg_aot.ops.gemm.checks import GemmArguments, check_gemm
from dg_aot.ops.linear.launch import LinearLaunch
from dg_aot.ops.linear.op import linear
from dg_aot.ops.linear.spec import MOST_TOKENS, config_named
from dg_aot.ops.quantize.op import dequantize, quantize

# M, N, K and the type. K ends within a block, and the first takes several waves of tiles.
_CASES = ((1, 20008, 2320, torch.bfloat16), (MOST_TOKENS, 333, 9360, torch.float16))


SAMPLES = (
    Sample(
        "linear",
        lambda x, weight, bias: linear(x, weight[0], weight[1], bias, False),
        lambda m: (uneven((m, 272)), quantize(uneven((136, 272)), WEIGHT_BLOCK), uneven((136,))),
    ),
)


class Trial:
    def __init__(self, device: Device, m: int, n: int, k: int, dtype: torch.dtype) -> None:
        where = torch.device("cuda", device.index)
        self._device, self.x = device, uneven((m, k), where).to(dtype)
        a, self.b = quantize(self.x), quantize(uneven((n, k), where), (128, 128))
        self.bias = uneven((n,), where)
        self._out = torch.empty(m, n, dtype=dtype, device=where)
        given = GemmArguments("gemm", a, self.b, self._out, None, self.bias)
        self._layout = check_gemm(given).layout
        self._expected = dequantize(a).double() @ dequantize(self.b).double().T + self.bias

    def run(self, config: Config, sms: int | None = None) -> Tensor:
        device, x_type = self._device, FLOAT_TYPES[self.x.dtype]
        launch = LinearLaunch(config, device, self._layout, sms or device.sms, x_type, False)
        addresses = (t.data_ptr() for t in (*self.b, self._out.zero_(), self.bias))
        stream = torch.cuda.current_stream(device.index).cuda_stream
        launch.start(self._layout, stream, self.x.data_ptr(), 0, *addresses)
        return self._out

    def error_of(self, config: Config, sms: int | None = None) -> float:
        return relative_error(self.run(config, sms), self._expected)


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    failures: dict[str, str] = {}
    trials = {case: Trial(device, *case) for case in _CASES}
    for name in names:
        for case, trial in trials.items():
            if not (error := trial.error_of(config_named(name))) <= TOLERANCE:
                failures.setdefault(name, f"relative error {error:.1e}: {case}")
    return failures
