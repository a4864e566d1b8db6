"""What our two linear kernels for vLLM share, and the classes of vLLM's that they derive from."""

from __future__ import annotations

import sys
from typing import Any

from vllm.model_executor.kernels import linear as kernels
from vllm.platforms import current_platform

from dg_aot.compat.servers.startup import device_obstacle


def replace_everywhere(name: str, theirs: Any, ours: Any) -> None:
    """In each module of vLLM's that has imported `theirs`, and so for those still to come."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and module and vars(module).get(name) is theirs:
            setattr(module, name, ours)


def name_of(part: Any) -> str:
    """The name of its class, if that is one of vLLM's. Other plug-ins reuse the names."""
    kind = type(part)
    return kind.__name__ if kind.__module__.startswith("vllm.") else ""


def _renamed(new: str, old: str) -> Any:
    """vLLM 0.36 has the new names."""
    return getattr(kernels, new, None) or getattr(kernels, old)


BlockKernel = _renamed("Fp8BlockLinearKernel", "Fp8BlockScaledMMLinearKernel")
RowKernel = _renamed("Fp8LinearKernel", "FP8ScaledMMLinearKernel")


class OurKernel:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        obstacle = device_obstacle(current_platform.device_type)
        return not obstacle, obstacle

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
