"""Runs each variant of the embedded kernels on small problems, for compute-sanitizer to watch.

python -m support.run_variants PART
"""

import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch

import dg_aot
from dg_aot.catalog import OPERATIONS
from dg_aot.cuda.driver import current_device
from dg_aot.dispatch.trials import wrong_samples
from dg_aot.formats import BLOCKS, FORMATS, INT4_FP8, MXFP4, SILU, TOKEN_BLOCKS, Gate
from dg_aot.gpus import HOPPER
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.sm90.space import suits
from dg_aot.ops.gated import trial as gated
from dg_aot.ops.gated.trial import GatedTrial
from dg_aot.ops.gemm.trial import Trial, in_format, with_format
from dg_aot.ops.linear import call as linear_call
from dg_aot.ops.linear import spec as linear_spec
from dg_aot.ops.linear.trial import Trial as LinearTrial
from dg_aot.ops.moe.spec import DOWN_CONFIGS, UP_CONFIGS
from dg_aot.ops.moe.trial import Case
from dg_aot.ops.moe.trial import Trial as MoeTrial
from dg_aot.ops.norm import trial as norm
from dg_aot.ops.prenorm import trial as prenorm
from dg_aot.ops.quantize import trial as quantize
from dg_aot.ops.route import trial as route
from dg_aot.ops.wgrad import trial as wgrad
from dg_aot.ops.wgrad.spec import CONFIGS
from dg_aot.tuning.selection import embedded_configs
from support import operand, weight
from support.bad_routings import BAD_ROUTINGS, routed_call
from support.indexer_cases import decode, prefill
from support.variants import one_of_each_variant

GEMM_SHARES = 4


def conversions():
    for rows, cols in ((37, 264), (37, 131), (1030, 2056), (1030, 2051)):
        x = torch.randn(rows, 2 * cols)
        for block in BLOCKS:
            dg_aot.dequantize(dg_aot.quantize(x, block))
        for block in TOKEN_BLOCKS:
            dg_aot.silu_mul_quantize(x, block=block)
    for shape in (2, 40000), (9000, 72):  # rows that are read twice, and CTAs that take several
        dg_aot.quantize(torch.randn(shape), (1, None))
    samples = [*quantize.SAMPLES, *gated.SAMPLES]
    assert not wrong_samples(samples, current_device(), ["training"], 150)


def layers():
    layer = dg_aot.nn.Linear(1040, 136)
    for rows in (37, 37, 1, 5, 130):
        layer(torch.randn(rows, 1040))
    layer = dg_aot.nn.Linear(16400, 1031, block=(None, None))
    layer.input_scale = torch.nn.Parameter(torch.ones(1), False)
    layer(x := torch.randn(3, 16400))
    # It prefetches only in a graph, and with the allocator's cache off none can be captured.
    torch.cuda.synchronize()
    with (
        patch.object(linear_call, "is_captured_behind_others"),
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        layer(x)
    few_tokens = LinearTrial(current_device(), 2, 264, 1296, torch.bfloat16)
    for config in one_of_each_variant(
        linear_spec.config_named(spec.name) for spec in linear_spec.KERNELS.generic()
    ):
        assert few_tokens.error_of(config, sms=max(2, config.split_k)) < 2e-3, config


def routings():
    for op, values, _ in BAD_ROUTINGS:
        routed_call(op)[0](torch.tensor(values))
        torch.cuda.synchronize()
        with pytest.raises(dg_aot.RoutingError):
            dg_aot.quantize(torch.ones(3, 128))
    dg_aot.grouped_gemm(operand(300, 256), weight(2, 131, 256), torch.tensor([7, 90]))
    dg_aot.masked_gemm(operand(2, 300, 256), weight(2, 136, 256), torch.tensor([7, 90]), 50)


def widening():
    b, counts = in_format(torch.randn(2, 40, 160), INT4_FP8), torch.tensor([7, 2200])
    dg_aot.masked_gemm(operand(2, 2300, 160), b, counts, 50)
    dg_aot.grouped_gemm(operand(2300, 160), b, counts.int())
    dg_aot.gemm(operand(2, 33024, block=(1, None)), in_format(torch.randn(16, 33024), INT4_FP8))
    x, *rest = Case(40, 3, 5, 144, 48, format=INT4_FP8).operands(torch.device("cuda"))
    dg_aot.moe(dg_aot.quantize(x), *rest)


def weight_gradients():
    for ends in [0, 3, 3, 130, 200], [333]:
        a, b = (
            dg_aot.quantize_both(torch.randn(333, n), offsets=torch.tensor(ends))[1]
            for n in (72, 131)
        )
        dg_aot.k_grouped_gemm(a, b, torch.tensor(ends))
    assert not wgrad.wrong_kernels(current_device(), CONFIGS)


def indexer():
    for heads in 8, 16, 27, 64:
        q, k, weights, starts, ends = prefill(29, 1001, heads)
        dg_aot.mqa_logits(q, k, weights, starts - 200, ends + 200)
        for queries, page in (1, 64), (5, 32):
            q, cache, weights, lengths, table, most = decode(3, queries, 1001, heads, page)
            dg_aot.paged_mqa_logits(q, cache, weights, 3 * lengths - 100, 2 * table - 9, 2 * most)
    assert not prenorm.wrong_kernels(current_device(), ["prenorm"])


def gemms(share):
    device = current_device()
    plain = (
        (Problem("gemm", 270, 264, 1040), torch.bfloat16, None),
        (Problem("gemm", 5, 133, 1040), torch.float32, None),
        (Problem("grouped", 60, 136, 1040, 3), torch.bfloat16, [7, 7, 50]),
    )
    fused = (
        (Problem("gated", 650, 384, 528), SILU, None),
        (Problem("moe", 290, 640, 528, 3), SILU, [7, 7, 290]),
    )
    trials = [
        kind(device, with_format(problem, own), *rest)
        for kind, cases in ((Trial, plain), (GatedTrial, fused))
        for problem, *rest in cases
        for own in FORMATS.values()
    ]
    configs = one_of_each_variant(embedded_configs(HOPPER))
    for config in configs[share::GEMM_SHARES]:
        for trial in trials:
            if suits(config, trial.problem) and config.is_gated == isinstance(trial, GatedTrial):
                # With few SMs, each CTA takes several tiles.
                assert trial.error_of(config, sms=8) < trial.tolerance, config


def experts():
    device = current_device()
    for tokens, top_k in (40, 3), (700, 24):
        assert MoeTrial(device, Case(tokens, top_k, 5, 144, 48)).error_of(None) < 0.02
    by_tokens = MoeTrial(device, Case(130, 32, 5, 144, 48, format=MXFP4))
    assert by_tokens.error_of(None) < by_tokens.tolerance
    for own, ups in UP_CONFIGS.items():
        case = Case(19, 3, 5, 144, 48, gate=Gate("relu2"), has_biases=True, format=own)
        assert MoeTrial(device, case).error_of(None) < 0.02
        case = Case(3, 2, 5, 1040, 176, gate=Gate("swiglu_oai", 7), has_biases=True, format=own)
        few_tokens, downs = MoeTrial(device, case), DOWN_CONFIGS[own.in_moe_down]
        for pair in (ups[0], downs[-1]), (ups[-1], downs[0]):
            assert few_tokens.error_of(pair, sms=8) < 0.02, pair


def norms_and_routers():
    assert not norm.wrong_kernels(current_device(), ["norm"])
    assert not route.wrong_kernels(current_device(), ["route", "route-product"])
    dg_aot.rms_norm_quantize(x := torch.randn(1, 16376), x[0], 1e-6, residual=x, block=(1, None))
    for dtype, experts in (torch.bfloat16, 383), (torch.float16, 5), (torch.float32, 130):
        x, router = (torch.randn(rows, 8200, dtype=dtype) for rows in (17, experts))
        dg_aot.route(x, router, 5, choice_bias=router[:, 0])
        dg_aot.route(x, router, 5, shared_experts=32, shared_gate=router[-1:])
    for dtype, tokens, experts in (torch.bfloat16, 33, 383), (torch.float16, 259, 5):
        dg_aot.route(*(torch.randn(rows, 8200, dtype=dtype) for rows in (tokens, experts)), 5)


def samples():
    for operation in OPERATIONS:
        for sample in operation.trials.SAMPLES:
            sample.results(torch.device("cuda"), 3)


PARTS = {
    **{f"gemms-{share}": (partial(gemms, share),) for share in range(GEMM_SHARES)},
    "experts": (experts,),
    "layers": (layers, routings, widening),
    "training": (conversions, weight_gradients),
    "step": (norms_and_routers,),
    "others": (indexer, samples),
}
"""Each takes a process of its own, so that they can run side by side."""

if __name__ == "__main__":
    torch.set_default_device("cuda")
    for step in PARTS[sys.argv[1]]:
        step()
    torch.cuda.synchronize()
    print("variants ran")
