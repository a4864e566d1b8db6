"""Puts dg_aot's kernels first in vLLM's choices."""

from __future__ import annotations

import sys
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.platforms import current_platform
from vllm.utils import import_utils
from vllm.utils.deep_gemm import is_deep_gemm_supported

from dg_aot import settings
from dg_aot.compat import real_deep_gemm
from dg_aot.compat.servers import deep_gemm_calls, rules, vllm_loading, vllm_prepared
from dg_aot.compat.servers.startup import switch_batch_invariance_on
from dg_aot.compat.servers.vllm_experts import (
    DgAotExperts,
    DgAotMaskedExperts,
    experts_for,
    require_known_calls,
)
from dg_aot.compat.servers.vllm_kernel import replace_everywhere
from dg_aot.compat.servers.vllm_linear import DgAotLinearKernel, kernel_list
from dg_aot.compat.servers.vllm_rows import DgAotRowKernel, row_kernel_list, vouch_for_invariance
from dg_aot.tuning import lookup
from dg_aot.version import __version__


def register() -> None:
    kernels, row_kernels, variables = kernel_list(), row_kernel_list(), envs.environment_variables
    if DgAotLinearKernel in kernels:
        return
    require_known_calls()
    activations = settings.activations()
    is_invariant, real = envs.VLLM_BATCH_INVARIANT, _real_deep_gemm()
    forget_modules = import_utils._has_module.cache_clear
    is_deep_gemm_supported()  # vLLM keeps this answer, so the stand-in changes none of its choices
    if hasattr(oracle.Fp8MoeBackend, "OOT"):
        _add_moe_backends()
    else:
        _wrap_the_oracle()
    kernels.insert(0, DgAotLinearKernel)
    row_kernels.insert(0, DgAotRowKernel)
    _refine_cut_blocks()
    vllm_prepared.register()
    vllm_loading.register()
    # These two key vLLM's cache of compiled graphs.
    variables["DG_AOT_PLUGIN"] = lambda: " ".join((__version__, *vllm_loading.lines))
    variables["DG_AOT_ACTIVATIONS"] = lambda: activations
    lookup.stop_tuning()
    if is_invariant:
        switch_batch_invariance_on()
        vouch_for_invariance()
    if real:
        real_deep_gemm.adopt(real)
    if current_platform.is_cpu() or (
        current_platform.is_cuda() and current_platform.is_device_capability(90)
    ):
        deep_gemm_calls.take_over((*deep_gemm_calls.NAMES, "set_num_sms"), adds=True)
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


def _refine_cut_blocks() -> None:
    """From 0.29, vLLM repeats the scales of blocks that a shard cuts, for the largest that fit."""
    hook = "refine_fp8_moe_block_shape"
    theirs: Any = getattr(oracle, hook, None)

    def refine(config: Any, weight_block_size: list[int]) -> Any:
        block, sizes = theirs(config, weight_block_size), config.intermediate_size_per_partition
        is_ours = block and config.moe_backend == "auto" and not DgAotExperts.obstacle(config)
        if is_ours and rules.takes_small_blocks(weight_block_size, config.hidden_dim, sizes):
            return list(rules.SMALL_BLOCK)
        return block

    if theirs:
        replace_everywhere(hook, theirs, refine)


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

    replace_everywhere(hook, theirs, select)
