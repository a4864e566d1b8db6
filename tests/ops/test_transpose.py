"""The transpose of FP8 weights."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import FP8

import dg_aot
from dg_aot.ops.quantize.op import transpose


@given(st.sampled_from([(), (1,), (3,)]), st.integers(1, 400), st.integers(1, 25), st.booleans())
@example((), 1030, 129, False)
def test_any_bytes_shape_and_strides(device, groups, n, sixteens, is_padded):
    k = 16 * sixteens
    codes = torch.randint(256, (*groups, n + is_padded, k + 32 * is_padded), dtype=torch.uint8)
    result = transpose(codes.view(FP8)[..., :n, :k])
    expected = torch.nn.functional.pad(codes[..., :n, :k].mT, (0, -n % 16))
    assert result.is_contiguous() and torch.equal(result.view(torch.uint8), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:, :24], "multiple of 16"),
        (lambda data: data.T, "stride 1"),
        (lambda data: data[:, 8:24], "aligned"),
        (lambda data: data.float(), "dtype"),
    ],
)
def test_bad_operands_are_named(device, change, message):
    with pytest.raises(dg_aot.Error, match=message):
        transpose(change(torch.zeros(32, 32).to(FP8)))
