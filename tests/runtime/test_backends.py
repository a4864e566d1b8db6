import pytest
import torch
from support import assert_close, operand, product, python, weight

import dg_aot


def test_an_installed_package_supplies_a_backend(tmp_path):
    (tmp_path / "shapes_only.py").write_text("""
class ShapesOnly:
    calls = []
    def quantize(self, x, out, block_rows, pow2_scales): self.calls.append("quantize")
    def dequantize(self, q, out, block_rows): self.calls.append("dequantize")
    def gemm(self, a, b, out, bias, accumulate): self.calls.append(tuple(out.shape))
""")
    (info := tmp_path / "shapes_only-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shapes_only\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[dg_aot.backends]\nmeta = shapes_only:ShapesOnly\n")
    python(f"""
import sys
sys.path.append({str(tmp_path)!r})
import torch, dg_aot
dg_aot.quantize(torch.ones(1, 16))
assert "shapes_only" not in sys.modules
a = dg_aot.quantize(torch.ones(2, 3, 32, device="meta"))
b = dg_aot.quantize(torch.ones(8, 32, device="meta"), (128, 128))
assert dg_aot.gemm(a, b).shape == (2, 3, 8)
assert dg_aot.get_backend("meta").calls == ["quantize", "quantize", (6, 8)]
""")


def test_a_registered_backend_serves_calls_that_were_prepared_before(device):
    ours, seen = dg_aot.get_backend(device), []

    class Logging:
        quantize, dequantize = ours.quantize, ours.dequantize

        def gemm(self, a, b, out, bias, accumulate):
            seen.append(len(out))
            ours.gemm(a, b, out, bias, accumulate)

    a, b, ends = operand(50, 256), weight(2, 64, 256), torch.tensor([10, 50])
    expected = dg_aot.grouped_gemm(a, b, ends)
    dg_aot.register_backend(device, Logging())
    try:
        assert_close(dg_aot.grouped_gemm(a, b, ends)[10:], product(a, b)[1, 10:])
        back = dg_aot.dequantize(dg_aot.quantize(expected))
    finally:
        dg_aot.register_backend(device, ours)
    assert seen == [10, 40] and torch.equal(back, dg_aot.dequantize(dg_aot.quantize(expected)))


def test_an_unknown_device_type_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'meta'.*cpu, cuda"):
        dg_aot.quantize(torch.ones(1, 16, device="meta"))


def test_an_incomplete_backend_is_refused():
    with pytest.raises(TypeError, match="lacks quantize, dequantize, gemm"):
        dg_aot.register_backend("xpu", object())


def test_a_backend_with_only_the_three_methods_serves_a_layer(device):
    ours, seen = dg_aot.get_backend(device), []

    class Released:
        dequantize = ours.dequantize

        def quantize(self, x, out, block_rows, pow2_scales):
            seen.append("quantize")
            ours.quantize(x, out, block_rows, pow2_scales)

        def gemm(self, a, b, out, bias, accumulate):
            seen.append("gemm")
            ours.gemm(a, b, out, bias, accumulate)

    layer, x = dg_aot.nn.Linear.from_float(torch.nn.Linear(256, 64)), torch.randn(5, 256)
    expected = layer(x)
    dg_aot.register_backend(device, Released())
    try:
        results = [layer(x), layer(x)]
    finally:
        dg_aot.register_backend(device, ours)
    assert seen == ["quantize", "gemm"] * 2 and all(torch.equal(y, expected) for y in results)
