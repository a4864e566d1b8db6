"""The measure of error that scripts take from `deep_gemm.testing`."""

from __future__ import annotations

from torch import Tensor

from dg_aot.compat.deep_gemm._lacking import no_such_function as __getattr__  # noqa: F401

__path__: list[str] = []


def calc_diff(x: Tensor, y: Tensor) -> Tensor:
    """The squared distance, over the sum of the squared norms."""
    x, y = x.double(), y.double()
    return (x - y).square().sum() / (x.square() + y.square()).sum().clamp(min=1e-300)
