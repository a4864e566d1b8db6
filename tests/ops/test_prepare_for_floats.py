"""`prepare_weights` for BF16 and FP16 tokens: the layout, and the values that it keeps."""

import copy
import io
import math
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP8, same_bits
from support.float_cases import INT4, KINDS, MXFP4, NVFP4, Checkpoint, checkpoint, wild
from support.mx_cases import same_values

import dg_aot
from dg_aot.weights import pieces

each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_BYTES", {"cpu": 4096, "cuda": 4096})
    monkeypatch.setattr(pieces, "_PIECES_A_WAIT", 2)


def assert_holds(weights, stored):
    for found, expected in zip(weights.to_checkpoint(), stored[:2], strict=True):
        assert found.dtype == expected.dtype and same_bits(found.cpu(), expected.cpu())
    if stored.global_scale is None:
        assert weights.global_scale is None
    else:
        assert same_bits(weights.global_scale.cpu(), stored.global_scale.cpu())


def e2m1_bits(nibble, register):
    sign, size = nibble >> 3, nibble & 7
    if register == 3:
        return sign << 14 | (size & 1) << 13 | (((size >> 1) - sign) % 4) << 10
    return sign << 15 - 3 * register | size << 6 - 3 * register


def place_and_code(kind, scales, row, group):
    """Where a unit holds the code of this group of it, and that code's bytes."""
    g, r, scale = (
        row % 8,
        row // 8 % 2,
        scales[group * 32 // kind.group if kind != NVFP4 else group],
    )
    if kind == MXFP4:
        return 4 * g + 2 * r + group % 2, bytes([int(scale + 254 - max(scales))])
    fraction, exponent = math.frexp(abs(scale))
    if kind == NVFP4:
        at = 8 * g + group % 4 // 2 * 4 + 2 * r + group % 2
        return at, bytes([exponent + 21 << 3 | int(16 * fraction - 8)])
    exponent -= math.frexp(max(map(abs, scales)))[1]
    t = (exponent + 29 << 10 | int(2048 * fraction - 1024)) + 4
    word = g + 8 * (group % 2) * (kind.group == 32)
    return 4 * word + 2 * r, struct.pack("<H", (scale < 0) << 15 | (t & 7) << 12 | t >> 3)


@each_kind
def test_units_lie_as_the_kernels_read_them(device, kind):
    stored = checkpoint(kind, 32, 256)
    weights, scales = stored.prepared(), stored.scale.double().tolist()
    size = 576 if kind in (NVFP4, INT4) else 544
    expected = [[bytearray(size) for _ in range(2)] for _ in range(4)]
    for row, nibbles in enumerate(stored.nibbles().tolist()):
        for k, nibble in enumerate(nibbles):
            unit, register = expected[k // 64][row // 16], k // 8 % 2 * 2 + row // 8 % 2
            at = 16 * (4 * (row % 8) + k % 8 // 2) + k // 16 % 4 * 4 + k % 2 * 2
            bits = nibble << 4 * register if kind.format == "int4" else e2m1_bits(nibble, register)
            unit[at], unit[at + 1] = unit[at] | bits & 255, unit[at + 1] | bits >> 8
            at, code = place_and_code(kind, scales[row], row, k // min(kind.group, 32))
            unit[512 + at : 512 + at + len(code)] = code
    assert weights.data.tolist() == [list(map(list, units)) for units in expected]
    if kind == MXFP4:
        row_scales = [math.ldexp(1, int(max(row)) - 127) for row in scales]
    elif kind == NVFP4:
        row_scales = stored.global_scale.tolist()
    else:
        row_scales = [math.ldexp(0.5, math.frexp(max(map(abs, row)))[1]) for row in scales]
    assert weights.scale[:, 0].tolist() == row_scales


@pytest.mark.parametrize("kind", [MXFP4, NVFP4, INT4], ids=str)
def test_padding_holds_zeros(device, kind):
    weights = checkpoint(kind, 5, 32).prepared()
    codec, ones = pieces.CODECS[weights.codec], torch.ones(16, 1)
    for dtype in torch.bfloat16, torch.float16:
        whole, _ = codec.widen_as(dtype, weights.data, ones, 64)
        assert whole[:5, :32].any() and not whole[5:].any() and not whole[:, 32:].any()


@pytest.mark.slow
@each_kind
@given(lead=st.sampled_from([(), (1,), (5,)]), n=st.integers(1, 100), groups=st.integers(1, 7))
def test_any_bytes_come_back_and_rounding_is_counted(device, small_pieces, kind, lead, n, groups):
    stored = wild(kind, *lead, n, kind.group * groups)
    before = copy.deepcopy(stored)
    weights, exact = stored.prepared(), stored.values()
    assert same_bits(stored.data, before.data) and same_bits(stored.scale, before.scale)
    assert (weights.format, weights.activations) == (kind.format, "float")
    assert weights.shape == exact.shape
    assert_holds(weights, stored)
    found = dg_aot.dequantize(weights)
    if kind.format != "int4":
        assert same_values(found, exact.float()) and weights.rounded == 0
        return
    scale = stored.scale.double().abs()
    largest = scale.nan_to_num(0, 0).amax(-1, keepdim=True)
    is_same = (found == exact.float()) | exact.isnan() & found.isnan()
    assert (is_same | ((found - exact).abs() <= largest * 2.0**-29)).all()
    assert weights.rounded == int((~is_same).sum())


def test_int4_is_exact_for_28_octaves_and_then_rounds(device):
    data = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2).byte().repeat(1, 31)
    scale = -(2.0 ** -torch.arange(31.0))
    stored = Checkpoint(data, scale.bfloat16()[None], None, "int4")
    weights, expected = stored.prepared(), stored.values()
    expected = (expected * 2**28).round() / 2**28
    assert torch.equal(dg_aot.dequantize(weights).double(), expected) and weights.rounded == 16 + 24
    assert_holds(weights, stored)


@pytest.mark.parametrize(("kind", "zeros"), [(MXFP4, 0), (NVFP4, 0), (INT4, 0x88)], ids=str)
def test_ordinary_checkpoints_keep_nothing_on_the_host(device, kind, zeros):
    stored = checkpoint(kind, 20, 96)
    stored.data[:, : kind.group // 2] = zeros
    stored.scale.view(torch.uint8)[:, : stored.scale.element_size()] = 0
    weights = stored.prepared()
    assert not len(weights.__getstate__()["originals"][0][0])
    assert_holds(weights, stored)


def test_int4_is_taken_in_words_as_compressed_tensors_packs_it(device):
    stored = checkpoint(INT4, 3, 20, 96)
    shifts = 4 * torch.arange(8)
    words = (stored.nibbles().unflatten(-1, (-1, 8)) << shifts).sum(-1).int()
    for data in words, words.mT.contiguous().mT:
        weights = stored._replace(data=data).prepared()
        assert same_bits(weights.data, stored.prepared().data)
        assert_holds(weights, stored._replace(data=words))


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1, 1), (3, 20), (3, 20, 1)], ids=str)
def test_a_global_scale_serves_all_matrices_or_one_or_a_row(device, shape):
    stored, given = checkpoint(NVFP4, 3, 20, 48), 1 + torch.rand(shape)
    each_row = given.view((*shape, 1, 1)[:2]).expand(3, 20)
    weights = stored.prepared(global_scale=given if shape else given.item())
    expected = stored._replace(global_scale=each_row).values()
    assert torch.equal(dg_aot.dequantize(weights), expected.float())


@each_kind
def test_interleaved_rows_become_the_gate_and_then_up(device, small_pieces, kind):
    stored = wild(kind, 3, 90, 128)
    weights, plain = stored.prepared(interleaved=True), dg_aot.dequantize(stored.prepared())
    assert same_values(dg_aot.dequantize(weights), torch.cat([plain[:, ::2], plain[:, 1::2]], 1))
    assert_holds(weights, stored)


@each_kind
def test_reloading_and_saving_keep_every_bit(device, kind):
    stored, other = wild(kind, 3, 40, 128), wild(kind, 3, 40, 128)
    weights = stored.prepared()
    torch.save(weights, file := io.BytesIO())
    address = weights.data.data_ptr()
    for expert in range(3):
        weights[expert].reload(*(t if t is None else t[expert].cpu() for t in other[:3]))
    assert_holds(weights, other)
    assert weights.data.data_ptr() == address and same_bits(weights.data, other.prepared().data)
    assert_holds(loaded := torch.load(io.BytesIO(file.getvalue())), stored)
    assert (loaded.format, loaded.activations) == (kind.format, "float")


@each_kind
def test_every_device_prepares_the_same_bits(device, kind):
    with torch.device("cpu"):
        stored = wild(kind, 3, 70, 256)
        here = stored.prepared()
    there = stored.prepared(device=device)
    assert same_bits(there.data.cpu(), here.data) and same_bits(there.scale.cpu(), here.scale)
    assert same_values(dg_aot.dequantize(there).cpu(), dg_aot.dequantize(here))
    assert_holds(there, stored)


@pytest.mark.parametrize(
    ("kind", "changes", "error", "message"),
    [
        (NVFP4, {"global_scale": None}, ValueError, "weight_scale_2, or 1 / weight_global_scale"),
        (NVFP4, {"global_scale": torch.ones(2, 2)}, ValueError, r"\[2\] for each matrix, or"),
        (NVFP4, {"global_scale": torch.ones(2).int()}, TypeError, "needs torch.float32"),
        (NVFP4, {"scale": torch.ones(2, 4, 4).to(FP8)}, ValueError, r"needs \[2, 4, 8\], for 1×16"),
        (INT4, {"global_scale": 2.0}, ValueError, "no global scale"),
        (INT4, {"scale": torch.ones(2, 4, 4)}, TypeError, "needs torch.bfloat16 or torch.float16"),
        (INT4, {"data": torch.ones(2, 4, 64).char()}, TypeError, "torch.uint8 or torch.int32"),
        (INT4, {"scale": torch.ones(2, 4, 8).half()}, ValueError, "G is 32, 64 or 128"),
        (INT4, {"data": torch.ones(2, 16, 4).int()}, ValueError, "AWQ and GPTQ, zero points"),
    ],
)
def test_bad_input_names_the_fix(kind, changes, error, message):
    with pytest.raises(error, match=message) as raised:
        checkpoint(kind, 2, 4, 128)._replace(**changes).prepared()
    assert isinstance(raised.value, dg_aot.Error)


def test_a_refused_reload_changes_nothing(device):
    for kind, other, message in [
        (NVFP4, checkpoint(NVFP4, 4, 128)[:2], "needs global_scale"),
        (INT4, checkpoint(INT4._replace(group=64), 4, 128)[:2], r"needs \[4, 4\], for 1×32"),
        (INT4, checkpoint(INT4._replace(scale_type=torch.half), 4, 128)[:2], "had torch.bfloat16"),
    ]:
        weights = (stored := checkpoint(kind, 4, 128)).prepared()
        with pytest.raises(dg_aot.Error, match=message):
            weights.reload(*other)
        assert_holds(weights, stored)
