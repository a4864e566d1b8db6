"""What our two linear kernels for vLLM share, and the classes of vLLM's that they derive from."""

from __future__ import annotations

from typing import Any

from vllm.model_executor.kernels import linear as kernels
from vllm.platforms import current_platform

from dg_aot.compat.servers.startup import device_obstacle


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
