"""A small model to train. As a script, with FOLDER, RANK, RANKS and DEVICE, it is one rank."""

import copy
import datetime
import os
import sys
import traceback

import pytest
import torch
import transformers

import dg_aot
from support import error


def tiny_model(moe_intermediate_size=144):
    """Every token takes all experts, so that rounding changes no choice."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", hidden_size=128, intermediate_size=272,
        moe_intermediate_size=moe_intermediate_size,
        num_experts=4, num_experts_per_tok=4, mlp_only_layers=[0], num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=1, head_dim=64, vocab_size=96, use_cache=False,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()


def batch(seed=0):
    torch.manual_seed(seed)
    return torch.randint(96, (2, 75))


def gradients_of(model, tokens):
    model.zero_grad()
    model(input_ids=tokens, labels=tokens).loss.backward()
    weights = ((name, each) for name, each in model.named_parameters() if each.requires_grad)
    return {name.removeprefix("module."): weight.grad for name, weight in weights}


def _trainable():
    dg_aot.nn.convert(model := tiny_model(), trainable=True)
    return model


def _frozen(skip=None):
    """Its norms, routers and embeddings train. One layer has a static scale."""
    dg_aot.nn.convert(model := tiny_model(), skip, block=(1, None))
    state = {"model.layers.1.self_attn.o_proj.input_scale": torch.tensor(0.01)}
    model.load_state_dict(state, strict=False)
    return model


def _four_bit():
    dg_aot.nn.convert(model := tiny_model(moe_intermediate_size=160), "*_proj", format="mxfp4")
    dg_aot.nn.convert(model)
    return model


def _adapted():
    import peft

    dg_aot.nn.convert(model := tiny_model())
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _sharded(model, mesh, param_dtype=None):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layers = [each for each in model.modules() if hasattr(each, "self_attn")]
    for layer in *layers, model:
        fully_shard(layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype))
    return model


def _assert_mean_gradients(model, plain, ranks, within):
    """Twice, since FSDP2 gathers into the same memory from the second step on."""
    steps = [gradients_of(plain, batch(seed).to(plain.device)) for seed in range(ranks)]
    for _ in range(2):
        found = gradients_of(model, batch(torch.distributed.get_rank()).to(plain.device))
        assert found.keys() == steps[0].keys()
        for name, part in found.items():
            whole = part.full_tensor() if hasattr(part, "full_tensor") else part
            assert error(whole, sum(step[name].float() for step in steps) / ranks) < within, name


def ddp(mesh):
    for new in _trainable, _frozen:
        ours, plain = (new().to(mesh.device_type) for _ in range(2))
        wrapped = torch.nn.parallel.DistributedDataParallel(ours)
        _assert_mean_gradients(wrapped, plain, mesh.size(), _within(mesh))


def fsdp2(mesh):
    for new in _trainable, _frozen, _four_bit:
        ours, plain = (new().to(mesh.device_type) for _ in range(2))
        _assert_mean_gradients(_sharded(ours, mesh), plain, mesh.size(), _within(mesh))


def fsdp2_in_bf16(mesh):
    ours, plain = (_adapted().to(mesh.device_type) for _ in range(2))
    floats = {name: each.clone() for name, each in plain.named_parameters()}
    for each in plain.parameters():  # the policy leaves the rotary buffers as they are
        each.data = each.data.bfloat16()
    _assert_mean_gradients(_sharded(ours, mesh, torch.bfloat16), plain, mesh.size(), 0.15)
    state = ours.state_dict()
    assert all(torch.equal(state[name].full_tensor(), each) for name, each in floats.items())
    ours.load_state_dict(state)
    shards = [each.to_local() for name, each in ours.named_parameters() if "k_proj" in name]
    assert [each.codes.nbytes for each in shards] == [64 * 128 // mesh.size()] * 2


def uneven_shards(mesh):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 131), torch.nn.Linear(16, 1))
    dg_aot.nn.convert(model.to(mesh.device_type))
    for layer in model:
        x = torch.randn(3, layer.in_features).to(mesh.device_type)
        expected, floats = layer(x), layer.weight.clone()
        assert torch.equal(fully_shard(layer, mesh=mesh)(x), expected)
        layer.reshard()
        assert torch.equal(layer.weight.full_tensor(), floats)


def broadcast(mesh):
    layer = dg_aot.nn.Linear(32, 8, device=mesh.device_type)
    layer.weight.fill_(1 + torch.distributed.get_rank())
    torch.distributed.broadcast(layer.weight.data, mesh.size() - 1)
    assert error(layer.weight, torch.full_like(layer.weight, mesh.size())) < 1e-6
    if torch.__version__ < "2.13":  # its broadcast does not ask a tensor's class
        return
    layer = dg_aot.nn.Linear(32, 8, device=mesh.device_type, format="mxfp4")
    layer.weight.fill_(1 + torch.distributed.get_rank())
    for entry in layer.state_dict().values():
        torch.distributed.broadcast(entry, mesh.size() - 1)
    assert error(layer.weight, torch.full_like(layer.weight, mesh.size())) < 1e-6


def _assert_alike(model, source, is_exact):
    """A weight that moves by BF16's rounding changes how later activations round."""
    with torch.no_grad():
        logits = [each(input_ids=batch().to(each.device)).logits for each in (model, source)]
    assert error(*logits) <= (0 if is_exact else 0.08)
    for each in model, source:
        if hasattr(each, "reshard"):
            each.reshard()
    for pair in zip(model.parameters(), source.parameters(), strict=True):
        wholes = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in pair)
        assert error(*wholes) <= (0 if is_exact else 0.005)


def _source_and_other(mesh, **options):
    """The first has scales that quantising its floats again would not give."""
    models = [tiny_model(160).to(mesh.device_type, torch.bfloat16) for _ in range(2)]
    for each in models[1].parameters():
        each.data.normal_(std=0.1)
    for model in models:
        dg_aot.nn.convert(model, "mlp.*_proj", **options)
    for key, scales in models[0].state_dict().items():
        if key.endswith("_scale_inv") and not options:
            scales.mul_(1.0017)
    return models


def checkpoints(mesh):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as states

    for options in {}, {"format": "int4-g32-float"}:
        for wrap in copy.deepcopy, lambda model: _sharded(copy.deepcopy(model), mesh):
            source, other = map(wrap, plain := _source_and_other(mesh, **options))
            folder = f"{sys.argv[1]}/checkpoint"
            checkpoint.save(states.get_model_state_dict(source), checkpoint_id=folder)
            for model in wrap(plain[0]), other:
                checkpoint.load(state := states.get_model_state_dict(model), checkpoint_id=folder)
                states.set_model_state_dict(model, state)
                _assert_alike(model, source, is_exact=model is not other or wrap is copy.deepcopy)


def whole_states(mesh):
    from torch.distributed.checkpoint import state_dict as states

    for options in {}, {"format": "int4-g32-float"}:
        source, other = _source_and_other(mesh, **options)
        expected = _sharded(copy.deepcopy(source), mesh)
        floats = {name: each.clone() for name, each in source.named_parameters()}
        ways = [(floats, False), (floats, True)]
        if mesh.device_type == "cuda" or options:  # gloo has no FP8
            ways.append((source.state_dict(), False))
        for state, is_broadcast in ways:
            how = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=is_broadcast)
            model = _sharded(copy.deepcopy(other), mesh)
            _assert_alike(model, model, is_exact=True)
            given = {} if is_broadcast and mesh.get_rank() else dict(state)
            states.set_model_state_dict(model, given, options=how)
            _assert_alike(model, expected, is_exact=state is not floats)


def sharded_writes(mesh):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    floats = (torch.nn.Linear(32, 131, False).to(mesh.device_type) for _ in range(2))
    layer, other = map(dg_aot.nn.Linear.from_float, floats)
    x = torch.randn(3, 32).to(mesh.device_type)
    before = fully_shard(layer, mesh=mesh)(x)
    for step in layer.unshard, layer.reshard:
        step()
        with pytest.raises(dg_aot.Error, match="is sharded"):
            layer.weight.mul_(2)
    assert torch.equal(layer(x), before)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))
    entry = layer.state_dict()["weight"]
    entry.copy_(-entry)
    with pytest.raises(dg_aot.Error, match="load_state_dict"):
        layer(x)
    layer.load_state_dict(layer.state_dict())
    assert error(layer(x), -other(x)) < 1e-5


def frozen_tensor_parallel(mesh):
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.Linear(256, 48))
    dg_aot.nn.convert(model.to(mesh.device_type))
    x = torch.randn(35, 128).to(mesh.device_type)
    expected = dg_aot.nn.dequantize(copy.deepcopy(model))(x).detach()
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    assert error(parallel.parallelize_module(model, mesh, plan)(x) + 0, expected) < 1e-3


def tensor_parallel(mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    for converts_first in True, False:
        torch.manual_seed(0)
        layers = torch.nn.Linear(128, 256), torch.nn.Tanh(), torch.nn.Linear(256, 48)
        ours = copy.deepcopy(exact := torch.nn.Sequential(*layers).to(mesh.device_type))
        x, found = torch.randn(2, 35, 128).to(mesh.device_type).requires_grad_(), []
        if converts_first:
            dg_aot.nn.convert(ours, trainable=True)
        parallel.parallelize_module(ours, mesh, plan)
        assert len(dg_aot.nn.convert(ours, trainable=True).converted) == 2
        for model in ours, exact:
            found.append(torch.autograd.grad(model(x).square().sum(), (x, *model.parameters())))
        for part, expected in zip(*found, strict=True):
            whole = part.full_tensor() if hasattr(part, "full_tensor") else part
            assert 1e-4 < error(whole, expected) < 0.12


def _within(mesh):
    """Attention's and the embedding's gradients on a GPU are summed in any order."""
    return 1e-5 if mesh.device_type == "cpu" else 0.1


WAYS = ddp, fsdp2, fsdp2_in_bf16, uneven_shards, broadcast, tensor_parallel
WAYS += frozen_tensor_parallel, checkpoints, whole_states, sharded_writes

if __name__ == "__main__":
    folder, rank, ranks, device = sys.argv[1:]
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if device == "cuda":
        torch.cuda.set_device(0)
    torch.distributed.init_process_group(
        "gloo" if device == "cpu" else "nccl", f"file://{folder}/store",
        datetime.timedelta(seconds=120), int(ranks), int(rank),
    )  # fmt: skip
    mesh = torch.distributed.init_device_mesh(device, (int(ranks),))
    for way in WAYS:
        try:
            way(mesh)
            print("passed", way.__name__)
        except Exception:  # the other ways still have their say
            traceback.print_exc()
    torch.distributed.destroy_process_group()
