"""Finds the launch for a layout, and prepares one where no earlier call has."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from dg_aot.cuda.driver import Device
from dg_aot.kernel.loading import require_support
from dg_aot.kernel.sm_limit import usable_sms
from dg_aot.matmul.gated_launch import launch_for
from dg_aot.matmul.params import GemmLayout
from dg_aot.ops.quantize.launch import QuantizeLaunch, QuantizeLayout
from dg_aot.recent import launches
from dg_aot.tuning.lookup import find_config

_Launch = TypeVar("_Launch")


def gemm_launch(device: Device, layout: GemmLayout, stream: int) -> tuple[Any, bool]:
    """What `launch_for` gives, and whether it stays the choice for this step of M."""
    sms, problem = usable_sms(device.sms), layout.problem
    config, lasting = find_config(device, problem.signature, sms, stream, problem.busy_groups)
    key = device, config.name, sms, layout.without_rows
    launch = launches.get(key) or launches.remember(key, launch_for(config, device, layout, sms))
    return launch, lasting


def shared_launch(kind: Callable[..., _Launch], *arguments: Hashable) -> _Launch:
    """`kind(*arguments)`, made once."""
    key = kind, *arguments
    return launches.get(key) or launches.remember(key, kind(*arguments))


def quantize_launch(device: Device, layout: QuantizeLayout) -> QuantizeLaunch:
    conversion = layout.fastest_conversion
    # Any launch of the function would do, but a model's few widths would keep patching it.
    key = device, conversion.symbol, layout.shape[2]
    if not (launch := launches.get(key)):
        require_support(device)
        launch = launches.remember(key, QuantizeLaunch(conversion, device, layout.shape[2]))
    return launch
