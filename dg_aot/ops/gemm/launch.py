"""From a GEMM's layout to its launch, on the kernel that the tables or tuning pick."""

from __future__ import annotations

from typing import Any

from dg_aot.cuda.driver import Device
from dg_aot.kernel.launch import launches
from dg_aot.kernel.sm_limit import usable_sms
from dg_aot.matmul.gated_launch import Launcher, launch_for
from dg_aot.matmul.params import GemmLayout
from dg_aot.tuning.lookup import find_config


def gemm_launch(
    device: Device, layout: GemmLayout, stream: int, launcher: Launcher = launch_for
) -> tuple[Any, bool]:
    """The launch, which all Ms on that kernel share, and whether it stays the choice for this M."""
    sms, problem = usable_sms(device.sms), layout.problem
    signature, groups = problem.signature, problem.busy_groups
    config, lasting = find_config(device, signature, sms, stream, groups, launcher)
    key = device, config.name, sms, layout.without_rows
    launch = launches.get(key) or launches.remember(key, launcher(config, device, layout, sms))
    return launch, lasting
