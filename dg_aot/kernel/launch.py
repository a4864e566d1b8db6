"""Launches that are prepared once, and patched with each call's sizes and addresses."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from dg_aot.cuda.driver import Device
from dg_aot.cuda.geometry import Geometry
from dg_aot.cuda.launch import Dependent, Launch, StructArgument
from dg_aot.kernel.loading import module_of
from dg_aot.kernel.spec import KernelSpec
from dg_aot.recent import Recent

_Launch = TypeVar("_Launch")
_Layout = TypeVar("_Layout")


launches = Recent(4096)
"""The prepared launches. Calls that differ only in their number of rows share one for each
kernel."""


def shared_launch(kind: Callable[..., _Launch], *arguments: Hashable) -> _Launch:
    """Returns `kind(*arguments)`, which is made only once for equal arguments."""
    key = kind, *arguments
    return launches.get(key) or launches.remember(key, kind(*arguments))


def plain_launch(
    spec: KernelSpec,
    symbol: str,
    device: Device,
    dependent: Dependent = Dependent.ALWAYS,
    threads: int = 0,
) -> tuple[Launch, Any]:
    """A launch of one CTA with no cluster, and its argument."""
    function = module_of(spec, device.gpu.arch).function(device, symbol)
    argument = StructArgument(spec.entry_points[symbol])
    geometry = Geometry((1, 1, 1), (threads or spec.threads, 1, 1), spec.smem_bytes)
    return Launch(function, geometry, argument, dependent), argument.value


class KernelLaunch(Generic[_Layout]):
    """The base of an operation's launch, which threads share.

    A subclass's `start` takes `_lock`, calls `_switch_to` if the operands' layout is not the last
    one, writes the addresses into `_params`, and starts `_launch`.
    """

    def __init__(
        self,
        spec: KernelSpec,
        symbol: str,
        device: Device,
        dependent: Dependent = Dependent.ALWAYS,
        threads: int = 0,
    ) -> None:
        self._launch, self._params = plain_launch(spec, symbol, device, dependent, threads)
        self._layout: _Layout | None = None
        self._lock = threading.Lock()

    def _switch_to(self, layout: _Layout) -> None:
        self._layout = None  # so that an interruption leaves no half-described layout in use
        self._describe(layout)
        self._layout = layout

    def _describe(self, layout: _Layout) -> None:
        """Writes the sizes and strides into `_params`, and sets the grid."""
        raise NotImplementedError
