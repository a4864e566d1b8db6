"""The GEMMs on prepared weights, against the checkpoint's values in FP64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Guarded, assert_close, captured, error, operand, part, same_bits, widened
from support.late_writer import assert_waits
from support.mx_cases import FORMATS, checkpoint, gated, weights

import dg_aot

each_format = pytest.mark.parametrize("format", FORMATS)
GATES = [
    {},
    {"activation": "gelu_tanh", "limit": 2.0},
    {"activation": "swiglu_oai"},
    {"activation": "situ"},
    {"activation": "relu2"},
]


@each_format
@pytest.mark.parametrize("m", [1, 7, 16, 65, 300])
@pytest.mark.parametrize(("n", "k"), [(1, 32), (96, 2880), (2880, 96), (203, 416)])
def test_gemm_matches_fp64(device, format, m, n, k):
    a, (b, values), guarded = operand(m, k), weights(format, n, k), Guarded((m, n))
    assert dg_aot.gemm(a, b, out=guarded.out) is guarded.out and guarded.is_intact()
    assert_close(guarded.out, widened(a) @ values.T)


@each_format
@given(
    m=st.integers(0, 300),
    n=st.integers(1, 300),
    groups=st.integers(1, 24),
    block=st.sampled_from([(1, 128), (1, None), (None, None)]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_any_sizes_tokens_and_types(device, format, m, n, groups, block, dtype):
    a, (b, values) = operand(m, 32 * groups, block=block), weights(format, n, 32 * groups)
    bias, out = torch.randn(n).to(dtype), torch.randn(m, n).to(dtype)
    expected = widened(a) @ values.T + bias
    assert_close(dg_aot.gemm(a, b, bias=bias, out_dtype=dtype), expected)
    expected += out
    assert_close(dg_aot.gemm(a, b, bias=bias, out=out, accumulate=True), expected)


@pytest.mark.parametrize("base", [13, 40, 127, 230])
def test_each_mxfp4_weight_is_exact_across_26_octaves(device, base):
    stored = checkpoint("mxfp4", 40, 27 * 32)
    octaves = (torch.arange(27) + torch.arange(40)[:, None]) % 27
    stored = stored._replace(scale=(base - octaves).clamp(min=0).byte())
    # One token for each weight of a row, with a scale that keeps the sums in FP32's range.
    factor = 2.0 ** max(-90, min(127 - base, 90))
    ones = torch.eye(27 * 32).to(torch.float8_e4m3fn), torch.full((27 * 32, 7), factor)
    found = dg_aot.gemm(ones, stored.prepared(), out_dtype=torch.float32)
    assert torch.equal(found.double(), stored.values().T * factor)


@each_format
@pytest.mark.parametrize("m", [3, 200])
def test_a_nan_scale_spoils_only_its_column(device, format, m):
    a, stored = operand(m, 160), checkpoint(format, 40, 160)
    clean, others = dg_aot.gemm(a, stored.prepared()), torch.arange(40) != 9
    stored.scale[9, 4] = 255
    found = dg_aot.gemm(a, stored.prepared())
    assert found[:, 9].isnan().all() and same_bits(found[:, others], clean[:, others])


@pytest.mark.parametrize("m", [3, 200])
def test_a_group_of_zeros_adds_nothing_whatever_its_scale(device, m):
    a, stored = operand(m, 160), checkpoint("mxfp4", 255, 160)
    stored.data[:, 32:48] &= 0x88
    stored.scale[:, 2] = torch.arange(255)
    assert_close(dg_aot.gemm(a, stored.prepared()), widened(a) @ stored.values().T)


@each_format
@pytest.mark.parametrize("rows", [5, 150])
@pytest.mark.parametrize("experts", [slice(3), slice(1, None, 2)], ids=str)
def test_batched_and_masked(device, format, rows, experts):
    a, (b, values) = operand(3, rows, 352), weights(format, 6, 72, 352)
    b, expected = b[experts], widened(a) @ values[experts].mT
    assert_close(dg_aot.batched_gemm(a, b), expected)
    assert_close(dg_aot.gemm(part(a, 1), b[1]), expected[1])
    counts = torch.tensor([rows, 0, rows // 2])
    is_used = torch.arange(rows) < counts[:, None]
    assert_close(dg_aot.masked_gemm(a, b, counts, rows // 2), expected * is_used[..., None])


@each_format
@pytest.mark.parametrize("counts", [[1, 0, 4], [130, 7, 256]])
def test_grouped_and_contiguous(device, format, counts):
    b, values = weights(format, 3, 200, 96)

    def expected(a, experts):
        return sum((experts == e)[:, None] * (widened(a) @ values[e].T) for e in range(3))

    experts = torch.tensor([e for e, count in enumerate(counts) for _ in range(count)])
    a = operand(len(experts), 96)
    assert_close(dg_aot.grouped_gemm(a, b, torch.tensor(counts).cumsum(0)), expected(a, experts))
    padded = [[e] * count + [-1] * (-count % 128) for e, count in enumerate(counts)]
    experts = torch.tensor([e for run in padded for e in run])
    a = operand(len(experts), 96)
    assert_close(dg_aot.contiguous_gemm(a, b, experts), expected(a, experts))


@pytest.mark.parametrize(
    ("format", "block"),
    [
        *((format, (1, 128)) for format in (*FORMATS, (128, 128))),
        *((format, (1, None)) for format in ((1, None), (None, None))),
        *((format, (1, 32)) for format in ((1, 32), (32, 32))),
    ],
    ids=str,
)
@pytest.mark.parametrize("gate", GATES, ids=str)
@pytest.mark.parametrize("m", [2, 150])
def test_gated_gemm_in_every_format(device, format, block, gate, m):
    a = operand(m, 352, block=block)
    if format in FORMATS:
        b, values = weights(format, 2 * 176, 352)
    else:
        b = dg_aot.quantize(torch.randn(2 * 176, 352) / 8, format)
        values = widened(b)
    found, exact = dg_aot.gated_gemm(a, b, **gate), gated(widened(a) @ values.T, **gate)
    expected = dg_aot.quantize(exact.float(), block)
    assert (found.data.shape, found.scale.shape) == (expected.data.shape, expected.scale.shape)
    assert error(found.scale, expected.scale) < 0.01 and error(widened(found), exact) < 0.035


@each_format
def test_a_row_does_not_depend_on_the_batch(device, monkeypatch, format):
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    a, (b, _) = operand(300, 2880), weights(format, 96, 2880)
    whole = dg_aot.gemm(a, b)
    for m in 1, 9, 40, 130:
        assert same_bits(dg_aot.gemm(part(a, slice(m)), b), whole[:m])


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("m", [4, 200])
def test_a_captured_graph_sees_reloaded_weights(format, m):
    with torch.device("cuda"):
        a, (b, _), new = operand(m, 416), weights(format, 200, 416), checkpoint(format, 200, 416)
        dg_aot.gemm(a, b)
        graph, (product, values) = captured(lambda: (dg_aot.gemm(a, b), dg_aot.dequantize(b)))
        b.reload(new.data.cpu(), new.scale.cpu())
        graph.replay()
        assert_close(product, widened(a) @ new.values().T)
        assert error(values, new.values()) < 1e-5


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("m", [4, 200])
def test_it_waits_for_a_late_writer(monkeypatch, format, m):
    with torch.device("cuda"):
        b, _ = weights(format, 200, 512)

        def inputs():
            return [each.contiguous() for each in operand(m, 512)]

        assert_waits(monkeypatch, inputs, lambda *a: dg_aot.gemm(a, b))


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("m", [4, 200])
def test_the_experts_wait_for_a_late_writer(monkeypatch, format, m):
    with torch.device("cuda"):
        b, _ = weights(format, 2, 200, 512)

        def inputs():
            ends = torch.stack([torch.randint(m, ()), torch.tensor(m)])
            return [*(each.contiguous() for each in operand(m, 512)), ends]

        assert_waits(monkeypatch, inputs, lambda *a: dg_aot.grouped_gemm(a[:2], b, a[2]))


@each_format
def test_bad_operands_name_the_fix(device, format):
    a, stored = operand(4, 160), checkpoint(format, 2, 40, 160)
    b, shorter = stored.prepared(), checkpoint(format, 40, 128).prepared()
    dg_aot.gemm(a, b[0])
    on_the_weights = b.data[0].view(torch.uint8).as_strided((4, 80), (80, 1)).view(torch.bfloat16)
    for call, message in [
        (lambda: dg_aot.gemm(a, b), r"b has shape \[2, 40, 160\], but must be \[N, K\]"),
        (lambda: dg_aot.gemm(a, shorter), "K is 160 in one and 128 in the other"),
        (lambda: dg_aot.gemm(operand(4, 160, block=(1, 32)), b[0]), rf"{format} weights take a in"),
        (lambda: dg_aot.gemm(torch.randn(4, 160), b[0]), "as dg_aot.quantize returns"),
        (lambda: dg_aot.gemm(b, b[0]), "a is a PreparedWeights"),
        (lambda: dg_aot.gemm(a, b[0], out=on_the_weights), "out overlaps b.data"),
        (lambda: dg_aot.gemm(a, b[0].to("meta")), "move them to one device"),
        (lambda: dg_aot.k_grouped_gemm(a, b, torch.tensor([4])), "b is a PreparedWeights"),
    ]:
        with pytest.raises(dg_aot.Error, match=message):
            call()


def test_k_is_checked_where_the_packed_shape_cannot_tell(device):
    a, (b, _), (longer, _) = operand(4, 96), weights("mxfp4", 8, 96), weights("mxfp4", 8, 128)
    assert b.data.shape == longer.data.shape and dg_aot.gemm(a, b).shape == (4, 8)
    with pytest.raises(dg_aot.InputValueError, match="K is 96 in one and 128"):
        dg_aot.gemm(a, longer)


def test_a_checkpoints_own_tensors_are_sent_to_prepare_weights(device):
    with pytest.raises(dg_aot.InputTypeError, match=r"dg_aot\.prepare_weights"):
        dg_aot.gemm(operand(4, 64), checkpoint("mxfp4", 8, 64)[:2])
