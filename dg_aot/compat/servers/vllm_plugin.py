"""Puts dg_aot's kernels first in vLLM's choices."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.utils import import_utils
from vllm.utils.deep_gemm import is_deep_gemm_supported

from dg_aot.compat import real_deep_gemm
from dg_aot.compat.servers.startup import Census, switch_batch_invariance_on
from dg_aot.compat.servers.vllm_experts import (
    DgAotExperts,
    DgAotMaskedExperts,
    count_experts,
    experts_for,
)
from dg_aot.compat.servers.vllm_linear import DgAotLinearKernel, count_linear, kernel_list
from dg_aot.compat.servers.vllm_rows import DgAotRowKernel, row_kernel_list
from dg_aot.tuning import lookup
from dg_aot.version import __version__

_log = init_logger("vllm.dg_aot")  # vLLM shows only what is logged under its name


def register() -> None:
    kernels, row_kernels, variables = kernel_list(), row_kernel_list(), envs.environment_variables
    if DgAotLinearKernel in kernels:
        return
    is_invariant, real = envs.VLLM_BATCH_INVARIANT, _real_deep_gemm()
    load_model = _counted(BaseModelLoader.load_model)
    forget_modules = import_utils._has_module.cache_clear
    is_deep_gemm_supported()  # vLLM keeps this answer, so the stand-in changes none of its choices
    if hasattr(oracle.Fp8MoeBackend, "OOT"):
        _add_moe_backends()
    else:
        _wrap_the_oracle()
    kernels.insert(0, DgAotLinearKernel)
    row_kernels.insert(0, DgAotRowKernel)
    BaseModelLoader.load_model = load_model
    variables["DG_AOT_PLUGIN"] = lambda: __version__  # these key vLLM's cache of compiled graphs
    lookup.stop_tuning()
    if is_invariant:
        switch_batch_invariance_on()
    if real:
        real_deep_gemm.adopt(real)
    if current_platform.is_cpu() or (
        current_platform.is_cuda() and current_platform.is_device_capability(90)
    ):
        real_deep_gemm.put_stand_in_ahead()
        forget_modules()  # its indexer asks only whether there is such a module


def _real_deep_gemm() -> Any:
    names = ("deep_gemm", "vllm.third_party.deep_gemm") if import_utils.has_deep_gemm() else ()
    found = (sys.modules[name] for name in names if name in sys.modules)
    real = [each for each in found if each.__name__ != real_deep_gemm.STAND_IN]
    return real[0] if real else None


def _add_moe_backends() -> None:
    """vLLM admits only one platform plug-in, so the hook is set on the platform that is there."""
    ours = {"dg_aot": DgAotExperts, "dg_aot_masked": DgAotMaskedExperts}
    theirs = current_platform.get_moe_backends
    type(current_platform).get_moe_backends = staticmethod(lambda: theirs() | ours)


def _wrap_the_oracle() -> None:
    """For the releases that have no hook."""
    hook = "select_fp8_moe_backend"
    theirs: Any = getattr(oracle, hook)

    def select(config: Any, weight_key: Any, activation_key: Any, *args: Any, **kwargs: Any) -> Any:
        ours, keys = experts_for(config), (weight_key, activation_key)
        takes, _ = ours.is_supported_config(ours, config, *keys, ours.activation_format())
        if takes and config.moe_backend == "auto":
            return ours.plain_backend, ours
        return theirs(config, *keys, *args, **kwargs)

    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and module and vars(module).get(hook) is theirs:
            setattr(module, hook, select)


def _counted(load_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load_model)
    def load_and_count(*args: Any, **kwargs: Any) -> Any:
        model, census = load_model(*args, **kwargs), Census("vLLM")
        for name, layer in model.named_modules():
            if isinstance(layer, LinearBase):
                count_linear(census, name, layer)
            elif isinstance(layer, RoutedExperts):
                count_experts(census, name, layer)
        _log.info_once("%s", census.finish(), scope="global")
        return model

    return load_and_count
