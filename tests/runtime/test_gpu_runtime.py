"""Streams, graphs, threads, dependent launch, huge tensors and tuning, on a real GPU."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    FP8,
    PROJECT,
    SQUARE,
    assert_close,
    captured,
    cli,
    operand,
    part,
    product,
    python,
    same_bits,
    weight,
)
from support.late_writer import assert_waits, behind_late_writer

import dg_aot
from dg_aot.cuda import launch
from dg_aot.cuda.driver import current_device
from dg_aot.dispatch.operands import CONSTANT
from dg_aot.formats import FORMATS
from dg_aot.gpus import HOPPER
from dg_aot.matmul.launch import GemmLaunch
from dg_aot.matmul.problem import Problem, step_tops
from dg_aot.matmul.sm90.space import suits
from dg_aot.ops.gemm.checks import GemmArguments, check_gemm
from dg_aot.ops.gemm.trial import Trial, in_format, with_format
from dg_aot.ops.linear.op import linear
from dg_aot.ops.linear.spec import KERNELS as LINEAR
from dg_aot.ops.linear.spec import MOST_TOKENS, linear_spec, quantizing_config
from dg_aot.ops.linear.trial import Trial as LinearTrial
from dg_aot.tables.tuned import read_tables
from dg_aot.tuning.selection import embedded_configs

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_the_gpu")]

UNPREPARED = [each for each in FORMATS.values() if not each.is_prepared]


@pytest.mark.slow
def test_every_embedded_kernel_matches_the_reference():
    report = json.loads(cli("verify", "--json").stdout)
    assert report["run_on"] and not report["failures"] and report["kernels"] > 20


@pytest.mark.parametrize("recipe", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_kernels_that_keep_k_whole_agree_to_the_bit(recipe, dtype):
    problem, first = with_format(Problem("gemm", 77, 333, 1040), FORMATS[recipe]), None
    trial = Trial(current_device(), problem, dtype, None)
    for config in embedded_configs(HOPPER):
        if config.split_k == 1 and suits(config, problem):
            result = trial.run(config).clone()
            first = result if first is None else first
            assert same_bits(result, first), config


@pytest.mark.parametrize(
    ("problem", "routing"),
    [
        (Problem("gemm", 700, 1416, 1168), None),
        (Problem("batched", 129, 584, 1168, 3), None),
        (Problem("masked", 200, 584, 1168, 40, 100), [7, 0, 200, 130] * 10),
        (Problem("masked", 200, 584, 1168, 33, 100), [200] * 32 + [0]),
        (Problem("grouped", 500, 584, 1168, 4), [7, 7, 300, 490]),
        (Problem("contiguous", 640, 584, 1168, 3), [2] * 256 + [-1] * 128 + [0] * 256),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_subtiles_in_the_last_wave_change_no_bit(problem, routing, dtype):
    trial = Trial(current_device(), problem, dtype, routing)
    usable = [c for c in embedded_configs(HOPPER) if c.split_k == 1 and suits(c, problem)]
    plain, with_subtiles = usable[0], [c for c in usable if c.has_subtiles]
    assert with_subtiles and trial.error_of(plain) < 2e-3
    expected = trial.run(plain).clone()
    for config, sms in itertools.product(with_subtiles, [*range(2, 20), None]):
        assert same_bits(trial.run(config, sms), expected), (config, sms)


@pytest.mark.slow
def test_no_m_of_a_table_shape_compiles_or_writes(monkeypatch, cache_dir):
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    monkeypatch.setenv("PATH", "")
    before = dg_aot.stats()
    shapes = [
        s for s in read_tables([PROJECT / "shapes/deepseek-v3.toml"]).shapes if s.op == "gemm"
    ]
    for _, n, k, *_ in shapes:
        a, b = operand(16385, k), weight(n, k)
        expected = product(part(a, slice(16385 - 64, None)), b)
        for m in (1, *(top + past for top in step_tops("gemm") for past in (0, 1))):
            assert_close(dg_aot.gemm(part(a, slice(-m, None)), b)[-64:], expected[-m:])
    after = dg_aot.stats()
    assert all(after[count] == before[count] for count in ("compiled", "tuned", "generic"))
    assert not cache_dir.exists()


UNSEEN = """
import json, torch, dg_aot
from support import *
torch.set_default_device("cuda")
a, b = operand(40, 1808), weight(1336, 1808)
kept, state = [t.clone() for t in (*a, *b)], torch.cuda.get_rng_state()
assert_close(dg_aot.gemm(a, b), product(a, b))
assert all(map(same_bits, kept, (*a, *b))) and torch.equal(state, torch.cuda.get_rng_state())
print(json.dumps(dg_aot.stats() | {"source": dg_aot.explain(40, 1336, 1808).source}))
"""


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_an_unseen_shape_is_tuned_once(compiler):
    first, second = (
        json.loads(python(UNSEEN, DG_AOT_ON_MISS="tune", DG_AOT_COMPILER=compiler).stdout)
        for _ in range(2)
    )
    assert (first["tuned"], first["source"]) == (1, "tuned") and first["compiled"] > 0
    assert (second["compiled"], second["tuned"], second["source"]) == (0, 0, "cached")


@pytest.mark.slow
def test_an_unseen_shape_with_no_compiler_and_no_cache(tmp_path):
    done = python(UNSEEN, DG_AOT_ON_MISS="tune", DG_AOT_NVRTC_PATH=tmp_path / "none")
    assert json.loads(done.stdout)["source"] == "generic" and "DG_AOT_NVRTC_PATH" in done.stderr
    done = python(UNSEEN, DG_AOT_ON_MISS="tune", DG_AOT_CACHE_DIR="/dev/null/cache")
    assert json.loads(done.stdout)["tuned"] == 1 and done.stderr.count("cannot be used") == 1


@pytest.mark.parametrize("op", ["grouped", "contiguous", "masked", "batched"])
def test_expert_gemms_tune(monkeypatch, op):
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    a, b, before = operand(1, 128, 1424), weight(1, 392, 1424), dg_aot.stats()["tuned"]
    arguments = {
        "grouped": (part(a, 0), b, torch.tensor([128])),
        "contiguous": (part(a, 0), b, torch.zeros(128, dtype=torch.int32)),
        "masked": (a, b, torch.tensor([128]), 100),
        "batched": (a, b),
    }[op]
    assert_close(getattr(dg_aot, f"{op}_gemm")(*arguments).view(1, 128, 392), product(a, b))
    assert dg_aot.stats()["tuned"] == before + 1


def test_a_shape_first_seen_in_a_capture_is_tuned_later(monkeypatch):
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    x, b, before = torch.zeros(24, 912), weight(776, 912), dg_aot.stats()
    graph, result = captured(lambda: dg_aot.gemm(dg_aot.quantize(x), b))
    x.normal_()
    graph.replay()
    assert_close(result, product(dg_aot.quantize(x), b))
    assert dg_aot.stats()["generic"] == before["generic"] + 1
    dg_aot.gemm(dg_aot.quantize(x), b)
    assert dg_aot.stats()["tuned"] == before["tuned"] + 1


def test_routing_may_change_between_replays(monkeypatch):
    monkeypatch.setenv("DG_AOT_CHECK", "1")
    a, b, counts = operand(3, 128, 256), weight(3, 136, 256), torch.zeros(3, dtype=torch.int32)
    out = torch.zeros(3, 128, 136, dtype=torch.bfloat16)
    graph, _ = captured(lambda: dg_aot.masked_gemm(a, b, counts, 16, out=out.zero_()))
    for values in ([128, 0, 7], [0, 0, 0], [1, 99, 128]):
        counts.copy_(torch.tensor(values))
        graph.replay()
        used = torch.arange(128) < counts[:, None]
        assert_close(out[used], product(a, b)[used])
        assert not out[~used].any()


def test_threads_on_their_own_streams():
    b, inputs = weight(576, 7168), [torch.randn(16, 7168) for _ in range(6)]
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**6)
            late = x.clone()
            results = [dg_aot.gemm(dg_aot.quantize(late), b) for _ in range(100)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(6) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert_close(results[0], product(dg_aot.quantize(x), b))
            assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("n", "k", "dtype"),
    [(4096, 4096, torch.bfloat16), (333, 1040, torch.float16), (136, 16, torch.float32)],
)
def test_a_layer_gives_the_bits_of_its_two_operations_at_any_m(n, k, dtype):
    layer = dg_aot.nn.Linear.from_float(torch.nn.Linear(k, n, dtype=dtype))
    x, b = torch.randn(3000, k, dtype=dtype), (layer.weight, layer.weight_scale_inv)
    sizes = [1, 1, 2, 3, 4, 5, 8, 7, 0, 128, 129, 100, *torch.randint(1, 3000, [150]).tolist()]
    results = [layer(x[:m]) for m in sizes]
    graph, replayed = captured(lambda: [layer(x[:m]) for m in sizes[:30]])
    graph.replay()
    for m, result in zip(sizes + sizes[:30], results + replayed, strict=True):
        a = dg_aot.quantize(x[:m])
        assert same_bits(result, dg_aot.gemm(a, b, bias=layer.bias, out_dtype=dtype)), m
    assert_close(results[-1], product(dg_aot.quantize(x[: sizes[-1]]), b) + layer.bias)


@pytest.mark.parametrize("block", [(1, None), (None, None), (32, 32), (1, 32)])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (845, 20000), (136, 160)])
def test_a_layer_of_another_recipe_gives_those_bits_too(n, k, block):
    layer = dg_aot.nn.Linear.from_float(torch.nn.Linear(k, n), block=block)
    x, b = torch.randn(600, k), (layer.weight, layer.weight_scale_inv)
    sizes = [1, 1, 2, 7, 0, 128, 129, 256, 257, 600]
    for static in [None] if block[1] else [None, 0.01, 0.003]:
        layer.input_scale = static and torch.nn.Parameter(torch.full([1], static), False)
        results = [layer(x[:m]) for m in sizes]
        graph, replayed = captured(lambda: [layer(x[:m].clone()) for m in sizes])
        graph.replay()
        for m, result in zip(2 * sizes, results + replayed, strict=True):
            a = dg_aot.quantize(x[:m], (1, block[1]), scale=static)
            assert same_bits(result, dg_aot.gemm(a, b, bias=layer.bias, out_dtype=x.dtype)), m
        assert_close(results[-1], product(a, b) + layer.bias)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_layer_prefetches_weights_that_are_still_being_written(monkeypatch, is_static):
    def inputs():
        data, scale = dg_aot.quantize(torch.randn(4096, 4096), (1, None))
        return [torch.randn(16, 4096), data, scale.contiguous(), 0.01 + torch.rand(4) / 10]

    def call(x, data, scale, static):
        return linear(x, data, scale, None, False, static[:1] if is_static else None)

    assert_waits(monkeypatch, inputs, call)


@pytest.mark.parametrize("k", [1040, 1280, 4368, 9360])
def test_quantising_inside_the_gemm_changes_no_bit(k):
    device, names = current_device(), {spec.name for spec in LINEAR.generic()}
    for m in 1, MOST_TOKENS:
        trial = LinearTrial(device, m, 2120, k, torch.bfloat16)
        a, expected = dg_aot.quantize(trial.x), torch.empty(m, 2120, dtype=torch.bfloat16)
        for config in filter(quantizing_config, embedded_configs(HOPPER)):
            names.discard(linear_spec(fused := quantizing_config(config)).name)
            layout = check_gemm(
                GemmArguments("gemm", a, trial.b, expected, None, trial.bias)
            ).layout
            addresses = (tensor.data_ptr() for tensor in (*a, *trial.b, expected, trial.bias))
            GemmLaunch(config, device, layout, device.sms).start(layout, 0, *addresses)
            for sms in 8, None:
                assert same_bits(trial.run(fused, sms), expected), (m, config, sms)
    assert len(names) < len(LINEAR.generic()) / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pow2_scales", [False, True])
def test_a_layer_at_a_few_tokens_takes_any_values(dtype, pow2_scales):
    layer = dg_aot.nn.Linear.from_float(torch.nn.Linear(7168, 2112), pow2_scales=pow2_scales)
    limits, x = torch.finfo(dtype), torch.randn(6, 7168, dtype=dtype)
    x[0, :300], x[1, 5], x[2] = 0, limits.min, x[2] * limits.tiny
    x[3, 7000], x[4, 128] = torch.nan, torch.inf
    expected = layer(x)
    assert expected[[3, 4]].isnan().all() and expected[[0, 2, 5]].isfinite().all()
    for rows in *x.split(1), *x.split(MOST_TOKENS):
        start = rows.storage_offset() // 7168
        assert same_bits(layer(rows), expected[start : start + len(rows)])


def test_threads_share_a_layer_at_different_ms():
    layer = dg_aot.nn.Linear.from_float(torch.nn.Linear(2048, 7168))
    inputs = [torch.randn(m, 2048) for m in (9, 12, 16, 200, 230, 256)]
    expected = list(map(layer, inputs))
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [layer(x) for _ in range(100)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(6) as pool:
        for wanted, results in zip(expected, pool.map(work, inputs), strict=True):
            assert all(same_bits(result, wanted) for result in results)


def test_a_thread_that_has_no_context():
    a, b, out = operand(9, 256), weight(200, 256), torch.empty(9, 200)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dg_aot.gemm, a, b, out=out).result()
    assert_close(out, product(a, b))


@pytest.mark.parametrize("sms", [1, 3, 100])
def test_a_limit_on_sms_compiles_nothing(monkeypatch, sms):
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    before = dg_aot.stats()["compiled"]
    dg_aot.set_num_sms(sms)
    try:
        assert dg_aot.get_num_sms() == sms
        for m, n, k in (16, 576, 7168), (700, 1112, 528):
            a, b = operand(m, k), weight(n, k)
            assert_close(dg_aot.gemm(a, b), product(a, b))
    finally:
        dg_aot.set_num_sms(None)
    assert dg_aot.stats()["compiled"] == before


@pytest.mark.parametrize("m", [1, 32])
@pytest.mark.parametrize("op", [dg_aot.gemm, dg_aot.gated_gemm])
@pytest.mark.parametrize("recipe", ["128x128", "32x32", "row", "mxfp8"])
def test_constant_weights_are_loaded_ahead_of_tokens_that_are_written_late(
    monkeypatch, recipe, op, m
):
    weights = in_format(torch.randn(6144, 4096), FORMATS[recipe])

    def call(*tokens):
        result = op(tokens, weights)
        return result if op is dg_aot.gemm else dg_aot.dequantize(result)

    def version():
        return [each.contiguous() for each in operand(m, 4096, block=FORMATS[recipe].token_block)]

    expected = call(*(tokens := version()))
    setattr(weights.data.untyped_storage(), CONSTANT, True)
    assert same_bits(call(*tokens), expected)
    assert_waits(monkeypatch, version, call)


@pytest.mark.parametrize("m", [16, 384])
@pytest.mark.parametrize(
    ("op", "recipe"),
    [
        *itertools.product(["gemm", "grouped", "quantize"], UNPREPARED),
        *itertools.product(["masked", "contiguous"], [FORMATS["128x128"]]),
    ],
)
def test_a_kernel_that_signals_early_and_writes_late(monkeypatch, op, recipe, m):
    def version(turn):
        rows, ends = (2, m) if op == "masked" else (m,), torch.tensor([m // (2 + turn), m])
        a = operand(*rows, 1024, block=recipe.token_block)
        b = operand(*(() if op == "gemm" else (2,)), 256, 1024, block=recipe.weight_block)
        extra = {
            "gemm": torch.randn(256),
            "contiguous": torch.full((m,), turn),
            "quantize": torch.randn(m, 1024),
        }.get(op, ends)
        return [tensor.contiguous() for tensor in (*a, *b, extra)]

    def call(a, a_scale, b, b_scale, extra):
        if op == "quantize":
            block = recipe.token_block
            pairs = dg_aot.quantize(extra, block), dg_aot.quantize(extra, block, scale=a_scale)
            return torch.stack(list(map(dg_aot.dequantize, pairs)))
        out = next(outs)
        if op == "gemm":
            return dg_aot.gemm((a, a_scale), (b, b_scale), bias=extra, out=out)
        hint = (m,) if op == "masked" else ()
        return getattr(dg_aot, f"{op}_gemm")((a, a_scale), (b, b_scale), extra, *hint, out=out)

    versions = [version(0), version(1)]
    memory = torch.zeros(52, *versions[0][0].shape[:-1], 256, dtype=torch.bfloat16)
    outs = iter(memory)
    expected = [call(*tensors).clone() for tensors in versions]
    graph, results = behind_late_writer(monkeypatch, versions, call, 50)
    for _ in range(40):
        memory.zero_()
        graph.replay()
        assert torch.equal(torch.stack(results), torch.stack(expected * 25))


def test_a_layer_behind_a_kernel_that_writes_late(monkeypatch):
    layer = dg_aot.nn.Linear.from_float(torch.nn.Linear(7168, 2112))
    for m in 1, 16:
        versions = torch.randn(2, m, 7168, dtype=torch.bfloat16)
        expected = list(map(layer, versions))
        graph, results = behind_late_writer(monkeypatch, [[x] for x in versions], layer, 50)
        for _ in range(40):
            graph.replay()
            assert torch.equal(torch.stack(results), torch.stack(expected * 25))


def test_a_graph_tells_our_kernels_from_others(monkeypatch):
    x, b, real, answers = torch.randn(16, 2048), weight(7168, 2048), launch._is_ours, []
    monkeypatch.setattr(launch, "_is_ours", lambda node: answers.append(real(node)) or answers[-1])

    def work():
        a = dg_aot.quantize(x)
        behind_ours = dg_aot.gemm(a, b)
        x.neg_()
        return behind_ours, dg_aot.gemm(a, b)

    expected = work()[0]
    graph, results = captured(work)
    x.neg_()
    graph.replay()
    assert answers == [True, False] and all(same_bits(result, expected) for result in results)


def test_a_chain_that_reuses_its_buffers():
    x, b = torch.randn(16, 2048).bfloat16(), dg_aot.quantize(torch.randn(2048, 2048) / 45, SQUARE)

    def chain(wait):
        y = x
        for _ in range(30):
            y = dg_aot.gemm(dg_aot.quantize(y), b)
            wait()
        return y

    expected = chain(torch.cuda.synchronize)
    graph, result = captured(lambda: chain(lambda: None))
    for _ in range(100):
        graph.replay()
        assert same_bits(result, expected)


def test_rows_past_2_to_the_31():
    x = torch.randn(524416, 4096, dtype=torch.bfloat16)
    a, b, last = dg_aot.quantize(x), weight(4096, 4096), slice(-200, None)
    assert same_bits(a.data[last], dg_aot.quantize(x[last]).data)
    assert_close(dg_aot.gemm(a, b, out=x)[last], product(part(a, last), b))
    del x
    back = dg_aot.dequantize(a, torch.bfloat16)
    assert same_bits(back[last], dg_aot.dequantize(part(a, last), torch.bfloat16))


def test_experts_past_2_to_the_31():
    last, a = weight(14336, 4096), operand(64, 128, 4096)
    b = (torch.zeros(64, 14336, 4096, dtype=FP8), torch.zeros(64, 112, 32))
    b[0][-1], b[1][-1] = last
    rows, counts = tuple(t.flatten(0, 1) for t in a), torch.full((64,), 128)
    for result in (
        dg_aot.batched_gemm(a, b),
        dg_aot.masked_gemm(a, b, counts, 128),
        dg_aot.grouped_gemm(rows, b, counts.cumsum(0)),
        dg_aot.contiguous_gemm(rows, b, torch.arange(64).repeat_interleave(128)),
    ):
        assert_close(result.view(64, 128, -1)[-1], product(part(a, -1), last))


def test_import_starts_no_context_and_preload_works():
    python("""
import torch, dg_aot
from cuda.bindings import driver
dg_aot.gemm, dg_aot.nn
assert driver.cuCtxGetCurrent()[0].name == "CUDA_ERROR_NOT_INITIALIZED"
dg_aot.preload()
assert dg_aot.stats()["compiled"] == 0
""")


@pytest.mark.slow
def test_tune_bench_and_doctor(tmp_path):
    table = tmp_path / "mine.toml"
    table.write_text("version = 1\n[[shape]]\nn = 1024\nk = 2048\nm = [16]\n")
    assert "tuned 1 signatures, and kept 0" in cli("tune", table).stdout
    table.write_text(table.read_text().replace("[16]", "[16, 32]"))
    assert "tuned 1 signatures, and kept 1" in cli("tune", table).stdout
    assert len(read_tables([table]).tuned[0].configs) == 2
    report = json.loads(cli("bench", 16, 7168, 2048, "--json").stdout)
    assert report["source"] == "embedded" and report["time_us"] > 0
    assert json.loads(cli("doctor", "--json").stdout)["ready"]
