"""What each operation's trial.py supplies, for `dg-aot verify` and for the tests."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.weights.prepared import PreparedWeights

CPU = torch.device("cpu")
TOLERANCE = 2e-3
REQUANTIZED_TOLERANCE = 2e-2
"""For a result that is quantised on its way, where a last bit can move a value by a whole step."""
UNPROMOTED_TOLERANCE = 6e-3
"""For FP8 products that the tensor cores sum over all of K, with only about 14 bits."""


class Sample(NamedTuple):
    """One call of an operation, as a user would make it. On CPU tensors it runs the reference."""

    name: str
    call: Callable[..., Any]
    """Returns a tensor of floats, or a tuple of those."""
    inputs: Callable[[int], tuple[Any, ...]]
    """Makes the call's arguments on the CPU, for a number of tokens that may be 0."""
    tolerance: float = TOLERANCE
    takes_out: bool = False
    """Whether the call also takes its one result as `out=`."""

    def arguments(self, device: torch.device, tokens: int) -> Any:
        with CPU:
            return _moved(self.inputs(tokens), device)

    def results(self, device: torch.device, tokens: int) -> tuple[Tensor, ...]:
        results = self.call(*self.arguments(device, tokens))
        return results if isinstance(results, tuple) else (results,)

    def error_on(self, device: torch.device, tokens: int) -> float:
        """The relative errors against the reference, added up. A logit of -inf counts as 1."""
        found, expected = (
            [result.cpu().nan_to_num(torch.nan, neginf=1) for result in self.results(where, tokens)]
            for where in (device, CPU)
        )
        return sum(map(relative_error, found, expected))


class Trials(Protocol):
    """An operation's trial.py."""

    SAMPLES: Sequence[Sample]

    def wrong_kernels(self, device: Device, names: Iterable[str]) -> dict[str, str]:
        """Runs the named kernels. Returns those whose results are off, each with a sign of it."""


def wrong_samples(
    samples: Iterable[Sample], device: Device, names: Iterable[str], *tokens: int
) -> dict[str, str]:
    """A `wrong_kernels` that blames all of `names` for any sample that is off."""
    gpu = torch.device("cuda", device.index)
    signs = [
        f"relative error {error:.1e}: {sample.name}"
        for sample, count in itertools.product(samples, tokens)
        if not (error := sample.error_on(gpu, count)) <= sample.tolerance
    ]
    return dict.fromkeys(names, "; ".join(signs)) if signs else {}


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, tuple):
        return tuple(_moved(part, device) for part in value)
    return value.to(device) if isinstance(value, (Tensor, PreparedWeights)) else value


def uneven(shape: tuple[int, ...], device: torch.device = CPU) -> Tensor:
    """Random values whose blocks differ in magnitude, so that a wrong scale shows."""
    generator = torch.Generator(device).manual_seed(sum(shape))
    values = torch.randn(shape, generator=generator, device=device)
    return values * torch.randn(shape, generator=generator, device=device).exp()


def relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result.double() - expected).norm() / expected.double().norm())
