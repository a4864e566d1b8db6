"""Every operation. The build, `preload`, `dg-aot verify` and `dg-aot inspect` walk this list.

An operation is a folder under ops/. Its modules load at first use, so that whoever wants only its
cubins imports neither torch nor the driver.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from dg_aot.errors import InputValueError

if TYPE_CHECKING:
    from dg_aot.dispatch.trials import Trials
    from dg_aot.kernel.spec import Kernels, KernelSpec


class Operation(NamedTuple):
    name: str
    """The name of its folder."""
    public: tuple[str, ...] = ()
    """The functions of its op.py that `dg_aot` exports."""

    @property
    def kernels(self) -> Kernels:
        return cast("Kernels", self._module("spec").KERNELS)

    @property
    def trials(self) -> Trials:
        return cast("Trials", self._module("trial"))

    def load(self) -> dict[str, Any]:
        """Defines the operation's torch operators, and returns its public functions by name."""
        module = self._module("op")
        return {name: getattr(module, name) for name in self.public}

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"dg_aot.ops.{self.name}.{name}")


OPERATIONS = (
    Operation("quantize", ("dequantize", "quantize", "quantize_both", "silu_mul_quantize")),
    Operation("wgrad", ("k_grouped_gemm",)),
    Operation("gemm", ("batched_gemm", "contiguous_gemm", "gemm", "grouped_gemm", "masked_gemm")),
    Operation("gated", ("gated_gemm",)),
    Operation("linear"),
    Operation("moe", ("moe",)),
    Operation("norm", ("rms_norm_quantize",)),
    Operation("route", ("route",)),
    Operation("indexer", ("mqa_logits", "paged_mqa_logits")),
    Operation("prenorm"),
)


def load_operations() -> dict[str, Any]:
    """Defines every torch operator, and returns all public functions by name."""
    return {name: function for each in OPERATIONS for name, function in each.load().items()}


def generic_specs() -> list[KernelSpec]:
    return [spec for operation in OPERATIONS for spec in operation.kernels.generic()]


def spec_named(name: str) -> KernelSpec:
    for operation in OPERATIONS:
        if spec := operation.kernels.spec_named(name):
            return spec
    raise InputValueError(
        f"no kernel is named {name!r}; `dg-aot list --json` names the embedded ones"
    )
