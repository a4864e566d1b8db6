"""DeepGEMM's settings. Only the number of SMs has a counterpart; none changes a result."""

from __future__ import annotations

from dg_aot import runtime
from dg_aot.compat.deep_gemm._lacking import shared_setting
from dg_aot.runtime import get_num_sms

__all__ = [
    "get_compile_mode", "get_num_sms", "get_pdl", "get_tc_util",
    "set_compile_mode", "set_num_sms", "set_pdl", "set_tc_util",
]  # fmt: skip

_recorded = {"compile_mode": 0, "pdl": 1, "tc_util": 100}


@shared_setting
def set_num_sms(new_num_sms: int) -> None:
    """0 lifts the limit."""
    runtime.set_num_sms(new_num_sms or None)


@shared_setting
def set_pdl(new_enable_pdl: bool) -> None:
    """Dependent launch stays on, since it is safe behind any kernel."""
    _recorded["pdl"] = new_enable_pdl


def get_pdl() -> bool:
    return bool(_recorded["pdl"])


@shared_setting
def set_tc_util(new_tc_util: int) -> None:
    _recorded["tc_util"] = new_tc_util


def get_tc_util() -> int:
    return _recorded["tc_util"]


@shared_setting
def set_compile_mode(new_compile_mode: int) -> None:
    """GEMMs run in every mode."""
    _recorded["compile_mode"] = new_compile_mode


def get_compile_mode() -> int:
    return _recorded["compile_mode"]
