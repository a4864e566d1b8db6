"""`dg-aot shapes from-model --backward`, against the products that a step really makes."""

import json

import pytest
import torch
from support.causal_lms import small
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

import dg_aot
from dg_aot.cli.app import app
from dg_aot.dispatch.scales import format_of


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket.__name__.removesuffix("_out")
        if operator.namespace == "dg_aot" and name in ("gemm", "grouped_gemm"):
            own = arguments[1:] if operator.overloadpacket.__name__.endswith("_out") else arguments
            tokens, weights = dg_aot.Quantized(*own[:2]), dg_aot.Quantized(*own[2:4])
            recipe = format_of("b", weights, "a", tokens).name
            self.shapes.add((name.removesuffix("_gemm"), *weights.data.shape[-2:], recipe))
        return operator(*arguments, **options or {})


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [384, 400], ids=["blocks", "rows"])
def test_it_lists_what_a_step_multiplies(tmp_path, hidden):
    model = small("qwen3_moe", hidden_size=hidden, head_dim=128, moe_intermediate_size=256)
    model.config.save_pretrained(tmp_path)
    words = ["shapes", "from-model", str(tmp_path), "--backward", "--json"]
    entries = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)["shapes"]
    listed = {(x["op"], x["n"], x["k"], x.get("recipe", "128x128")) for x in entries}
    dg_aot.nn.convert(model)
    with Products() as products:
        model(torch.arange(9)[None]).logits.sum().backward()
    assert len(products.shapes) >= 4 and products.shapes <= listed
    assert {each for each in listed if each[0] == "gemm"} <= products.shapes
