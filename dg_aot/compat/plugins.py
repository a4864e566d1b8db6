"""The entry points that vLLM and SGLang call at start-up. They wait for `DG_AOT_PLUGIN=1`."""

from __future__ import annotations

import os

from dg_aot import settings
from dg_aot.compat import install


def vllm() -> None:
    if settings.plugin():
        from dg_aot.compat.vllm_kernels import register

        install()
        register()


def sglang() -> None:
    if settings.plugin():
        install()
        # SGLang would run each shape at every M up to 16384, to make DeepGEMM compile them.
        os.environ.setdefault("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "0")
