"""A launch's grid, block, cluster and shared memory: checked, and in the driver's form."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from dg_aot.cuda.driver import cuda
from dg_aot.errors import InputTypeError, InputValueError

Sizes = int | Sequence[int]

_LAUNCH = cuda.CUlaunchAttributeID
_MOST = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64), "cluster": (8, 8, 8)}


class Geometry(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    smem_bytes: int = 0
    cluster: tuple[int, ...] = (1, 1, 1)

    @classmethod
    def checked(cls, grid: Sizes, block: Sizes, smem_bytes: int, cluster: Sizes | None) -> Geometry:
        if not hasattr(smem_bytes, "__index__") or smem_bytes < 0:
            raise InputValueError(f"smem_bytes is {smem_bytes!r}, but must be a count of bytes")
        clusters = _three("cluster", 1 if cluster is None else cluster)
        geometry = cls(_three("grid", grid), _three("block", block), int(smem_bytes), clusters)
        if math.prod(clusters) > 8 or any(map(operator.mod, geometry.grid, clusters)):
            raise InputValueError(
                f"cluster is {cluster}, but must have at most 8 blocks and divide the grid {grid}"
            )
        return geometry

    def driver_config(self) -> Any:
        """One more attribute follows those that it counts. That one makes the launch dependent."""
        attributes = []
        if self.cluster != (1, 1, 1):
            attributes.append(attribute := cuda.CUlaunchAttribute())
            attribute.id = _LAUNCH.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            sizes = attribute.value.clusterDim
            sizes.x, sizes.y, sizes.z = self.cluster
        dependent = cuda.CUlaunchAttribute()
        dependent.id = _LAUNCH.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.block
        config.sharedMemBytes = self.smem_bytes
        config.attrs = [*attributes, dependent]
        config.numAttrs = len(attributes)
        return config


def _three(name: str, sizes: Any) -> tuple[int, ...]:
    try:
        given = tuple(map(operator.index, sizes if isinstance(sizes, Sequence) else [sizes]))
    except TypeError:
        raise InputTypeError(f"{name} is {sizes!r}, but must be one to three integers") from None
    full = (*given, 1, 1)[:3]
    if not 1 <= len(given) <= 3 or min(full) < 1 or any(map(operator.gt, full, _MOST[name])):
        unit = "threads" if name == "block" else "blocks"
        raise InputValueError(
            f"{name} is {sizes}, but must be one to three sizes, from 1 up to {_MOST[name]} {unit}"
        )
    return full
