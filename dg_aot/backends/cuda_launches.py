"""Finds the launch for a layout, and prepares one where no earlier call has."""

from __future__ import annotations

from dg_aot.backends.prepared import launches
from dg_aot.cuda.driver import Device
from dg_aot.families.gemm.launch import GemmLaunch
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.sm_limit import usable_sms
from dg_aot.families.modules import require_support
from dg_aot.families.quantize.launch import QuantizeLaunch, QuantizeLayout
from dg_aot.tuning.lookup import find_config


def gemm_launch(device: Device, layout: GemmLayout, stream: int) -> tuple[GemmLaunch, bool]:
    """Also returns whether it stays the choice for this step of M."""
    sms, problem = usable_sms(device.sms), layout.problem
    config, lasting = find_config(device, problem.signature, sms, stream, problem.busy_groups)
    key = device, config.name, sms, layout.without_rows
    launch = launches.get(key) or launches.remember(key, GemmLaunch(config, device, layout, sms))
    return launch, lasting


def quantize_launch(device: Device, layout: QuantizeLayout) -> QuantizeLaunch:
    conversion = layout.fastest_conversion
    # Any launch of the function would do, but a model's few widths would keep patching it.
    key = device, conversion.symbol, layout.shape[2]
    if not (launch := launches.get(key)):
        require_support(device)
        launch = launches.remember(key, QuantizeLaunch(conversion, device))
    return launch
