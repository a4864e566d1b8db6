"""Hands a GEMM's tensors to its launch, with the routing that says which rows are whose."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dg_aot import settings
from dg_aot.cuda.driver import Device
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Run
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.problem import Problem


def check_routing(problem: Problem, routing: Tensor, gpu: Device, stream: Stream) -> None:
    """Under `DG_AOT_CHECK`, reads the routing on the host, which waits for the GPU."""
    if settings.check_routing() and not gpu.is_capturing(stream()):
        problem.row_layout.read(problem, routing.tolist())


def gemm_run(launch: Any, layout: GemmLayout, problem: Problem, gpu: Device, stream: Stream) -> Run:
    """`problem` is the one whose row layout describes the routing."""
    skipped_bytes = layout.has_first_bound * layout.routing_bytes

    def run(
        a: Tensor,
        a_scale: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        out: Tensor,
        bias: Tensor | None,
        routing: Tensor | None,
    ) -> None:
        routing_address = 0
        if routing is not None:
            check_routing(problem, routing, gpu, stream)
            routing_address = routing.data_ptr() + skipped_bytes
        launch.start(
            layout,
            stream(),
            a.data_ptr(),
            0 if a_scale is None else a_scale.data_ptr(),
            b.data_ptr(),
            b_scale.data_ptr(),
            out.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            routing_address,
        )

    return run
