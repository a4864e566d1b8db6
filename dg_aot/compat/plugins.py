"""The entry points that vLLM and SGLang call at start-up. They wait for `DG_AOT_PLUGIN=1`."""

from __future__ import annotations

import os

from dg_aot import settings
from dg_aot.activity import warn_once
from dg_aot.compat import install
from dg_aot.errors import Error


def vllm() -> None:
    if not settings.plugin():
        return
    try:
        from dg_aot.compat.vllm_kernels import register

        register()
    except (ImportError, AttributeError, KeyError) as error:
        warn_once(
            "vllm",
            f"dg_aot's plug-in stays off, since it does not fit this release of vLLM ({error!r}); "
            "it is tested with 0.26.0 and 0.35.0",
        )
        return
    try:
        install()
    except Error as error:
        warn_once("vllm", f"dg_aot takes only vLLM's linear layers: {error}")


def sglang() -> None:
    if settings.plugin():
        install()
        # SGLang would run each shape at every M up to 16384, to make DeepGEMM compile them.
        os.environ.setdefault("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "0")
