"""Loads checkpoints with vLLM's loader, and checks their norms, routers and shared experts.

python -m support.servers.vllm_fused CASE RANK SCRATCH CHECKPOINT...

Each block is held against the same one in a model that is loaded with those left to vLLM.
"""

import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.forward_context import get_forward_context, set_forward_context

import dg_aot
from dg_aot.compat.servers import vllm_between, vllm_routers
from dg_aot.compat.servers.routers import MOST_TOKENS
from support import error
from support.servers.vllm_process import config_for, device, load, reload
from support.servers.vllm_stand_ins import route_as_on_a_gpu, stand_in_for_its_kernels

case, rank, scratch, *folders = sys.argv[1:]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "dg_aot":
            self.names[operator.__name__.partition(".")[0]] += 1
        return operator(*args, **kwargs or {})


def routes():
    """On a GPU the router runs inside an operator of vLLM's, where no dispatch mode sees it."""
    return patch("dg_aot.compat.servers.routers.route", wraps=dg_aot.route)


def tokens(count, width):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count)).to(
        device, torch.bfloat16
    )


class Loaded:
    def __init__(self, folder, **options):
        self.config = config_for(folder, case, max_model_len=128, **options)
        self.model = load(self.config, int(rank), Path(scratch, "ranks"))
        self.layer = self.model.model.layers[-1]
        (self.block,) = (each for each in self.layer.children() if hasattr(each, "experts"))
        self.width = self.config.model_config.get_hidden_size()

    def run(self, count, padding=None):
        with set_forward_context(None, self.config, num_tokens=count):
            get_forward_context().is_padding = padding
            return self.block(tokens(count, self.width))


def assert_alike(ours, theirs, count):
    """A token may go to another expert where two are a rounding apart."""
    rows = [error(*pair) for pair in zip(ours.run(count), theirs.run(count), strict=True)]
    assert torch.tensor(rows).quantile(0.9, interpolation="lower") < 0.025, (count, rows)


def check_the_router(ours, theirs):
    for count in 1, 20, MOST_TOKENS + 1:
        with routes() as seen:
            assert_alike(ours, theirs, count)
        assert seen.call_count == (count <= MOST_TOKENS)
    with patch("vllm.envs.VLLM_MOE_SKIP_PADDING", True):
        padded = ours.run(4, torch.arange(9, device=device) >= 3)
    assert torch.equal(padded[:3], ours.run(4)[:3])
    assert not padded[3].any() or ours.block.experts.shared_experts


def check_what_watches_the_router(ours, theirs):
    def reverse(gate, inputs, output):
        return (-output[0], None) if isinstance(output, tuple) else -output

    before, chosen = ours.run(5), []
    hooks = [
        vllm_routers.gate_of(each.block).register_forward_hook(reverse) for each in (ours, theirs)
    ]
    assert_alike(ours, theirs, 5)
    assert error(ours.run(5), before) > 0.1
    for hook in hooks:
        hook.remove()
    for each in ours, theirs:
        each.block.experts.router.set_capture_fn(chosen.append)
        each.run(5)
        each.block.experts.router.set_capture_fn(None)
    assert torch.equal(*chosen)


def check_the_shared_expert(ours, theirs):
    mlp = [
        getattr(x.block, "shared_experts", None) or x.block.shared_expert for x in (ours, theirs)
    ]
    assert ours.block.experts.shared_experts is None is not theirs.block.experts.shared_experts
    sizes = [
        sum({p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in own}.values())
        for own in (ours.block.parameters(), theirs.block.parameters())
    ]
    assert sizes[0] == sizes[1]
    for each in mlp:  # as a trainer that hands over new tensors
        each.down_proj.weight_scale_inv.data = 3 * each.down_proj.weight_scale_inv
    assert_alike(ours, theirs, 5)
    before = ours.run(5)
    for each in mlp:
        each.register_forward_hook(lambda mlp, inputs, output: -output)
    assert_alike(ours, theirs, 5)
    assert error(ours.run(5), before) > 0.5


def check_the_norms(ours, theirs):
    def first_product(loaded, residual):
        attention = getattr(loaded.layer, "self_attn", None) or loaded.layer.attn
        linear = getattr(attention, "qkv_proj", None) or attention.fused_qkv_a_proj
        normed = loaded.layer.input_layernorm(tokens(7, ours.width), residual)
        floats, total = normed if residual is not None else (normed, torch.ones(1))
        return linear(floats)[0], total

    def negate(norm, inputs, output):
        output[0].neg_()

    for has_residual in False, True:
        with Calls() as calls:
            results = first_product(ours, tokens(8, ours.width)[1:] if has_residual else None)
        expected = first_product(theirs, tokens(8, ours.width)[1:] if has_residual else None)
        assert error(results[0], expected[0]) < 0.03 and torch.equal(results[1], expected[1])
        assert calls.names == {"rms_norm_quantize": 1, "gemm": 1}, calls.names
    with ours.layer.input_layernorm.register_forward_hook(negate):
        assert torch.equal(first_product(ours, tokens(8, ours.width)[1:])[0], -results[0])


def check_the_dense_layer(ours, theirs):
    layer, other = (each.model.model.layers[0] for each in (ours, theirs))
    with Calls() as calls:
        result = layer.mlp(normed := layer.post_attention_layernorm(tokens(6, ours.width)))
    assert calls.names == {"rms_norm_quantize": 1, "gated_gemm": 1, "gemm": 1}, calls.names
    assert (found := error(result, expected := other.mlp(normed))) < 0.025, found
    with layer.mlp.act_fn.register_forward_hook(lambda *given: -given[2]):
        assert torch.equal(layer.mlp(normed), -expected)


def check_what_is_left(theirs):
    for part in theirs.block.experts, theirs.block.experts.router:
        assert vllm_routers.router_obstacle(theirs.block) is None
        with patch.object(part, "novelty", 0, create=True):
            assert vllm_routers.router_obstacle(theirs.block) == "routers with novelty"
    with patch.dict("os.environ", DG_AOT_BATCH_INVARIANT="1"):
        assert "deterministic" in vllm_routers.router_obstacle(theirs.block)


if device == "cpu":
    route_as_on_a_gpu()
    stand_in_for_its_kernels()
for folder in map(Path, folders):
    ours = Loaded(folder)
    with patch.object(vllm_between, "fuse", return_value=set()):
        theirs = Loaded(folder)
    check_the_router(ours, theirs)
    if folder.name == "glm4_moe":
        check_the_dense_layer(ours, theirs)
    if case == "one":
        check_what_watches_the_router(ours, theirs)
        if hasattr(getattr(ours.layer, "input_layernorm", None), "dg_aot_terms"):
            check_the_norms(ours, theirs)
        before = ours.run(5)
        for each in ours, theirs:
            reload(each.config, each.model, folder / "other")
        assert error(ours.run(5), before) > 0.5
        check_the_router(ours, theirs)
        if ours.block.experts.router.dg_aot_parts[1]:
            check_the_shared_expert(ours, theirs)
            with patch("dg_aot.compat.servers.vllm_prepared.is_sharing_weights", True):
                assert Loaded(folder).block.experts.shared_experts
        check_what_is_left(theirs)
    print(f"{folder.name} is right")
