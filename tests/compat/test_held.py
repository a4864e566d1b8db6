"""Prepared weights in a layer that is laid out as the servers do it, and the rules for those."""

import pytest
import torch
from support import error
from support.servers.packed_model import packed

import dg_aot
from dg_aot.compat.servers import rules, stored
from dg_aot.compat.servers.held import HeldLinear
from dg_aot.compat.servers.startup import Census

N, K = 48, 128
STORED = {
    "mxfp4": stored.MXFP4, "mxfp8": stored.MXFP8, "nvfp4": stored.NVFP4,
    "int4": stored.integers(4, True, 32, None),
}  # fmt: skip


def fused(format):
    """Two projections in one layer, and their values."""
    (first, top), (second, bottom) = packed(format, N, K), packed(format, 2 * N, K)
    layer = torch.nn.Module()
    for name, value in first.items():
        layer.register_parameter(name, torch.nn.Parameter(torch.cat([value, second[name]]), False))
    verdict = rules.judge_prepared("qkv_proj", format, [], torch.bfloat16, K)
    layer.dg_aot_held = HeldLinear(layer, STORED[format], verdict, K, [N, 2 * N])
    return layer, layer.dg_aot_held, torch.cat([top, bottom])


@pytest.mark.parametrize("format", STORED)
def test_an_update_of_some_rows_keeps_the_rest_and_the_memory(format):
    (layer, held, values), x = fused(format), torch.randn(5, K).bfloat16()
    assert not held.obstacle()
    held.prepare(), held.prepare()
    (matrix,), address = held.matrices, layer.dg_aot_data.data_ptr()
    assert not any(each.numel() for each in matrix.large)
    assert error(held.product(x, None), x.double() @ values.T) < (0.04 if "8" in format else 0.006)
    new, values[:N] = packed(format, N, K)
    matrix.unpack()
    for name, value in new.items():
        getattr(layer, name).data[: len(value)] = value
    held.prepare()
    assert layer.dg_aot_data.data_ptr() == address
    assert error(dg_aot.dequantize(matrix.weights, dtype=torch.float32), values) < 1e-6


def test_a_layer_with_more_than_we_know_is_left():
    layer, held, _ = fused("nvfp4")
    layer.pre_quant_scale = torch.nn.Parameter(torch.ones(K))
    assert held.obstacle() == "layers with pre_quant_scale"
    del layer.pre_quant_scale
    layer.is_bmm = True
    assert held.obstacle() == rules.READ_BY_MODEL
    census = Census("SGLang")  # nor is one counted that the model took apart before we repacked it
    assert census.count_unless_fp8("proj", layer, None)
    assert census.finish().startswith("dg_aot serves 0 linear layers")


def test_widened_scales_must_be_powers_of_two():
    layer, held, _ = fused("mxfp4")
    layer.weight_scale.data = torch.full(layer.weight_scale.shape, 0.3)
    with pytest.raises(dg_aot.InputValueError, match="not powers of two"):
        held.prepare()


@pytest.mark.parametrize(
    ("weights", "declared", "usual", "asked"),
    [
        ("mxfp4", ["mxfp4-bf16"], "mxfp4-fp16", "mxfp4"),
        ("mxfp4", ["128x128", "mxfp4"], "mxfp4", "mxfp4"),
        ("mxfp4", ["mxfp4", "mxfp4-bf16"], "mxfp4-fp16", "mxfp4"),
        ("mxfp4", [], "mxfp4-fp16", "mxfp4"),
        ("mxfp8", [], "mxfp8", "mxfp8"),
        ("mxfp8", ["mxfp8-bf16"], None, "mxfp8"),
        ("int4", ["int4-bf16"], "int4-fp16", "int4-fp16"),
        ("nvfp4", ["nvfp4"], None, None),
    ],
)
def test_a_layer_gets_the_tokens_that_are_declared_or_asked_for(
    monkeypatch, weights, declared, usual, asked
):
    for value, recipe in ("", usual), ("fp8", asked):
        monkeypatch.setenv("DG_AOT_ACTIVATIONS", value)
        verdict = rules.judge_prepared("mlp.down_proj", weights, declared, torch.float16, K)
        assert verdict.recipe == recipe and bool(verdict.obstacle) == (recipe is None)


def test_what_keeps_a_prepared_layer_with_the_server():
    def obstacle(name="o_proj", weights="int4", dtype=torch.bfloat16, k=K, experts=1):
        return rules.judge_prepared(name, weights, [], dtype, k, experts=experts).obstacle

    assert not obstacle()
    assert obstacle("self_attn.kv_b_proj") == obstacle("attn.wo_a") == rules.READ_BY_MODEL
    assert "in float32" in obstacle(dtype=torch.float32)
    assert "multiple of 32" in obstacle(k=720) and "1024 experts" in obstacle(experts=1025)
    assert "zero points" in obstacle(weights=stored.integers(4, False, 32, None).format)
    assert "other than 32" in obstacle(weights=stored.integers(4, True, -1, None).format)
