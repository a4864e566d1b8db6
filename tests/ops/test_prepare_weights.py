"""`prepare_weights`: the values that it keeps, and what its result can do."""

import copy
import io
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP8, same_bits
from support.mx_cases import FORMATS, MAGNITUDES, Checkpoint, checkpoint, same_values

import dg_aot
from dg_aot.weights import pieces

each_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_BYTES", {"cpu": 4096, "cuda": 4096})
    monkeypatch.setattr(pieces, "_PIECES_A_WAIT", 2)


def wild(format, *shape, scale_rows=1):
    """Any bytes at all, with groups of zeros, so that many groups round and some are NaN."""
    data, scale, _ = checkpoint(format, *shape, scale_rows=scale_rows)
    groups = data.view(torch.uint8).random_(256).unflatten(-1, (shape[-1] // 32, -1))
    groups[torch.rand(groups.shape[:-1]) < 0.2] &= 0x88 if format == "mxfp4" else 0x80
    top = torch.randint(-10, 270, (*scale.shape[:-1], 1))
    return Checkpoint(data, (top - torch.randint(34, scale.shape)).clamp(0, 255).byte(), format)


def assert_holds(weights, stored):
    for found, expected in zip(weights.to_checkpoint(), stored[:2], strict=True):
        assert found.dtype == expected.dtype and same_bits(found.cpu(), expected.cpu())


def test_mxfp4_lies_as_the_kernels_read_it(device):
    stored = checkpoint("mxfp4", 21, 96)
    weights, scales = stored.prepared(), stored.scale.tolist()
    assert weights.data.shape == (2, 2, 544) and weights.data.is_contiguous()
    expected = [[bytearray(544) for _ in range(2)] for _ in range(2)]
    for row, values in enumerate(stored.data.tolist()):
        for k in range(96):
            unit, g = expected[k // 64][row // 16], row % 8
            word, nibble = row // 8 % 2 + k // 32 % 2 * 2, values[k // 2] >> k % 2 * 4 & 15
            at, i = (4 * g + k % 16 // 4) * 16 + 4 * word, k % 4 + k % 32 // 16 * 4
            unit[at + i // 2] |= (nibble & 7) << i % 2 * 4
            unit[at + i % 4] |= nibble >> 3 << (7 if i < 4 else 3)
            unit[512 + 4 * g + word] = 4 * (27 - max(scales[row]) + scales[row][k // 32])
    assert weights.data.tolist() == [list(map(list, units)) for units in expected]
    assert weights.scale.tolist() == [[math.ldexp(1, max(row) - 140)] for row in scales]


def test_mxfp8_fills_each_rows_range_and_pads_it_to_128_bytes(device):
    weights = checkpoint("mxfp8", 3, 21, 96).prepared()
    largest = weights.data.float().abs().amax(-1)
    assert weights.data.stride() == (21 * 128, 128, 1) and weights.scale.shape == (3, 21, 1)
    assert (largest > 224).all() and (largest <= 448).all()


@each_format
@given(
    lead=st.sampled_from([(), (1,), (5,)]),
    n=st.integers(1, 100),
    groups=st.integers(1, 7),
    is_square=st.booleans(),
)
def test_any_bytes_come_back_and_rounding_is_counted(
    device, small_pieces, format, lead, n, groups, is_square
):
    rows = 32 if is_square and format == "mxfp8" else 1
    stored = wild(format, *lead, n, 32 * groups, scale_rows=rows)
    before = copy.deepcopy(stored)
    weights, exact = stored.prepared(), stored.values()
    assert same_bits(stored.data, before.data) and same_bits(stored.scale, before.scale)
    assert (weights.format, weights.shape) == (format, exact.shape)
    assert_holds(weights, stored)
    found = dg_aot.dequantize(weights)
    assert torch.equal(found.isnan(), exact.isnan())
    # Rows that leave FP32's range are rounded once more by `dequantize`.
    largest = exact.nan_to_num().abs().amax(-1, keepdim=True)
    is_plain = ((largest < 2.0**127) & (largest > 2.0**-100)).expand_as(exact) & ~exact.isnan()
    slack = largest * (2.0**-26 if format == "mxfp4" else 2.0**-17)
    assert ((found - exact).abs() <= slack)[is_plain].all()
    differing = int((found != exact)[is_plain].sum())
    assert differing <= weights.rounded <= differing + int((~is_plain & ~exact.isnan()).sum())


@pytest.mark.parametrize("base", [31, 127, 250])
def test_mxfp4_is_exact_for_26_octaves_and_then_rounds_to_even(device, base):
    data = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2).byte().repeat(1, 32)
    stored = Checkpoint(data, (base - torch.arange(32)).byte()[None], "mxfp4")
    weights, expected = stored.prepared(), stored.values().view(32, 4, 8)
    lowered = {
        27: [0, 0, 0.5, 1, 1, 1.5, 2, 3],
        28: [0, 0, 0, 0.5, 0.5, 1, 1, 1.5],
        29: [0, 0, 0, 0, 0, 0.5, 0.5, 1],
        30: [0, 0, 0, 0, 0, 0, 0, 0.5],
        31: [0] * 8,
    }
    count = 0
    for group, sizes in lowered.items():
        count += 4 * sum(a != b / 2 ** (group - 26) for a, b in zip(sizes, MAGNITUDES, strict=True))
        expected[group] = expected[group].sign() * expected.new_tensor(sizes)
        expected[group] *= math.ldexp(1, base - 26 - 127)
    assert torch.equal(dg_aot.dequantize(weights).double(), expected.view(1, -1))
    assert weights.rounded == count
    assert_holds(weights, stored)


@each_format
def test_a_group_of_zeros_may_have_any_scale_and_costs_nothing(device, format):
    stored = checkpoint(format, 20, 96)
    stored.data.view(torch.uint8).unflatten(1, (3, -1))[:, 1] = 0
    stored.scale[:, 1] = torch.tensor([0, 254] * 10)
    clean = stored._replace(scale=stored.scale.clone())
    clean.scale[:, 1] = stored.scale[:, 0]
    weights = stored.prepared()
    assert same_bits(dg_aot.dequantize(weights), dg_aot.dequantize(clean.prepared()))
    assert weights.rounded == clean.prepared().rounded
    assert_holds(weights, stored)


def test_mxfp8_rounds_only_what_becomes_subnormal(device):
    data = torch.tensor([[1.875] * 32 + [1.125] * 64]).to(FP8)
    stored = Checkpoint(data, torch.tensor([[127, 114, 113]]).byte(), "mxfp8")
    weights, expected = stored.prepared(), stored.values()
    expected[0, 64:] = 2.0**-14
    assert torch.equal(dg_aot.dequantize(weights).double(), expected) and weights.rounded == 32


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_nan_scale_spoils_exactly_its_group(device, format, dtype):
    stored = checkpoint(format, 2, 20, 96)
    stored.data.view(torch.uint8).bitwise_or_(0x60 if format == "mxfp8" else 0)
    stored.data.view(torch.uint8).bitwise_and_(0xF7)
    stored.scale[1, 17, 1] = 255
    weights = stored.prepared()
    assert same_values(dg_aot.dequantize(weights, dtype), stored.values().to(dtype))
    assert int(dg_aot.dequantize(weights).isnan().sum()) == 32 and weights.rounded == 0


def _as_parameters(data, scale):
    return [torch.nn.Parameter(each, requires_grad=False) for each in (data, scale)]


def _misaligned(data, scale):
    return [torch.cat([t[..., :1], t], -1)[..., 1:] for t in (data, scale)]


@pytest.mark.parametrize(
    "spell",
    [
        lambda data, scale: (data.view(torch.int8), scale.view(torch.float8_e8m0fnu)),
        lambda data, scale: (data.view(torch.float4_e2m1fn_x2), scale),
        lambda data, scale: (data.unflatten(-1, (-1, 16)), scale),
        lambda data, scale: (data.mT.contiguous().mT, scale.mT.contiguous().mT),
        lambda *both: [each.repeat_interleave(2, 1)[:, 1::2] for each in both],
        _misaligned,
        _as_parameters,
    ],
)
def test_tensors_are_taken_as_checkpoints_hold_them(device, spell):
    stored = wild("mxfp4", 3, 32, 128)
    data, scale = spell(*stored[:2])
    weights, expected = Checkpoint(data, scale, "mxfp4").prepared(), stored.prepared()
    assert same_bits(weights.data, expected.data) and same_bits(weights.scale, expected.scale)
    for found, given_tensor in zip(weights.to_checkpoint(), (data, scale), strict=True):
        assert found.dtype == given_tensor.dtype
        assert torch.equal(found.view(torch.uint8), given_tensor.view(torch.uint8))


@pytest.mark.parametrize(("format", "rows"), [("mxfp4", 1), ("mxfp8", 1), ("mxfp8", 32)])
def test_interleaved_rows_become_the_gate_and_then_up(device, small_pieces, format, rows):
    stored = wild(format, 3, 90, 96, scale_rows=rows)
    weights, plain = stored.prepared(interleaved=True), dg_aot.dequantize(stored.prepared())
    assert same_values(dg_aot.dequantize(weights), torch.cat([plain[:, ::2], plain[:, 1::2]], 1))
    assert_holds(weights, stored)


@each_format
def test_slices_share_memory_and_reload_in_place(device, format):
    stored, other = wild(format, 4, 40, 96), wild(format, 4, 40, 96)
    with torch.inference_mode():
        weights = stored.prepared()
    addresses, last = (weights.data.data_ptr(), weights.scale.data_ptr()), weights[-1]
    assert weights[1:3].data.data_ptr() == weights[1].data.data_ptr() == weights.data[1].data_ptr()
    assert weights.rounded == sum(each.rounded for each in weights) > 0
    weights[1].reload(other.data[1].cpu(), other.scale[1].cpu())
    weights[::2].reload(other.data[::2], other.scale[::2])
    assert_holds(last, (stored.data[3], stored.scale[3]))
    assert_holds(weights[:3], (other.data[:3], other.scale[:3]))
    weights.reload(*other[:2])
    assert_holds(last, (other.data[3], other.scale[3]))
    assert same_values(dg_aot.dequantize(weights), dg_aot.dequantize(other.prepared()))
    assert weights.rounded == other.prepared().rounded
    assert (weights.data.data_ptr(), weights.scale.data_ptr()) == addresses


def _saved_and_loaded(weights):
    torch.save({"weights": weights}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["weights"]


@each_format
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w)), _saved_and_loaded]
)
def test_a_copy_is_whole_and_independent(device, format, copied):
    stored = wild(format, 3, 40, 96)
    weights = stored.prepared()
    twin, values, rounded = copied(weights), dg_aot.dequantize(weights), weights.rounded
    weights.reload(*wild(format, 3, 40, 96)[:2])
    assert_holds(twin, stored)
    assert same_values(dg_aot.dequantize(twin), values) and twin.rounded == rounded
    assert twin.data.stride() == weights.data.stride() and twin.device == weights.device


@each_format
def test_every_device_prepares_the_same_bits(device, format):
    with torch.device("cpu"):
        stored = wild(format, 3, 70, 96)
        here = stored.prepared()
    assert here.to("cpu") is here
    for there in stored.prepared(device=device), here.to(device):
        assert there.device.type == device and there.to(device) is there
        assert same_bits(there.data.cpu(), here.data) and same_bits(there.scale.cpu(), here.scale)
        assert there.rounded == here.rounded and there.to_checkpoint("cpu")[0].is_cpu
        assert_holds(there, stored)


@pytest.mark.gpu
@each_format
def test_temporaries_do_not_grow_with_the_stack(format):
    with torch.device("cuda"):
        data, scale, _ = checkpoint(format, 1, 5760, 2880)
    torch.cuda.reset_peak_memory_stats()
    weights = Checkpoint(data.expand(32, -1, -1), scale.expand(32, -1, -1), format).prepared()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 100 << 20
    assert same_bits(weights[31].data, weights[0].data)


def _bytes(*shape, **options):
    return torch.zeros(shape, dtype=torch.uint8, **options)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"format": "nf4"}, ValueError, "must be 'mxfp4' or 'mxfp8' or 'nvfp4' or 'int4'"),
        ({"format": "nvfp4"}, dg_aot.UnsupportedError, "only for BF16 and FP16 tokens"),
        (
            {"format": "mxfp8", "activations": "float"},
            dg_aot.UnsupportedError,
            "only for FP8 tokens",
        ),
        ({"activations": "bf16"}, ValueError, "must be 'fp8'"),
        ({"global_scale": 2.0}, ValueError, "no global scale"),
        ({"data": [1]}, TypeError, "data is a list"),
        ({"data": torch.zeros(4, 32)}, TypeError, "mxfp4 needs torch.uint8 or torch.int8"),
        ({"scale": torch.zeros(4, 2)}, TypeError, "needs torch.uint8 or torch.float8_e8m0fnu"),
        ({"scale": _bytes(4, 4)}, ValueError, r"K = 64, so scale needs \[4, 2\]"),
        ({"format": "mxfp8"}, ValueError, r"\[4, 1\], for 1×32 or \[1, 1\], for 32×32"),
        ({"data": _bytes(4, 24)}, ValueError, "K is 48, but mxfp4 needs a multiple of 32"),
        ({"data": _bytes(32), "scale": _bytes(2)}, ValueError, r"needs \[N, K/2\] or"),
        ({"data": _bytes(0, 32), "scale": _bytes(0, 2)}, ValueError, "from 1 to"),
        ({"data": _bytes(4, 32, device="meta")}, ValueError, "load it first"),
        ({"data": _bytes(3, 32), "scale": _bytes(3, 2), "interleaved": True}, ValueError, "even"),
        ({"device": "meta"}, ValueError, "name a real one"),
        ({"device": torch.float16}, TypeError, "must be a device"),
    ],
)
def test_bad_input_names_the_fix(changes, kind, message):
    good = {"data": _bytes(4, 32), "scale": _bytes(4, 2), "format": "mxfp4", "activations": "fp8"}
    with pytest.raises(kind, match=message) as raised:
        dg_aot.prepare_weights(**good | changes)
    assert isinstance(raised.value, dg_aot.Error)


def test_a_refused_reload_changes_nothing(device):
    stored = checkpoint("mxfp8", 2, 40, 96)
    weights = stored.prepared()
    with pytest.raises(dg_aot.InputValueError, match=r"weights\[expert\].reload"):
        weights.reload(*checkpoint("mxfp8", 40, 96)[:2])
    with pytest.raises(dg_aot.InputValueError, match="blocks of 32×32, but these weights had 1×32"):
        weights.reload(*checkpoint("mxfp8", 2, 40, 96, scale_rows=32)[:2])
    with pytest.raises(dg_aot.InputValueError, match="one matrix"):
        weights[0][0]
    with pytest.raises(dg_aot.InputTypeError, match="an expert or a slice"):
        weights[:, 3]
    assert_holds(weights, stored)
