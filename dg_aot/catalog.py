"""Every kernel family. The build, `preload`, `dg-aot verify` and `dg-aot inspect` walk it."""

from __future__ import annotations

from dg_aot.errors import InputValueError
from dg_aot.families.training.spec import TRAINING
from dg_aot.kernel.spec import KernelSpec
from dg_aot.matmul.spec import GEMM
from dg_aot.ops.indexer.spec import INDEXER
from dg_aot.ops.linear.spec import LINEAR
from dg_aot.ops.moe.spec import MOE
from dg_aot.ops.prenorm.spec import PRENORM
from dg_aot.ops.quantize.spec import QUANTIZE
from dg_aot.ops.wgrad.spec import WGRAD_FAMILY

FAMILIES = (GEMM, LINEAR, MOE, QUANTIZE, INDEXER, PRENORM, WGRAD_FAMILY, TRAINING)


def generic_specs() -> list[KernelSpec]:
    return [spec for family in FAMILIES for spec in family.generic()]


def spec_named(name: str) -> KernelSpec:
    for family in FAMILIES:
        if spec := family.spec_named(name):
            return spec
    raise InputValueError(
        f"no kernel is named {name!r}; `dg-aot list --json` names the embedded ones"
    )
