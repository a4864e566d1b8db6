"""A small model to train. As a script, with FOLDER and RANK, it is one of two ranks."""

import os
import sys

import pytest
import torch
import transformers

import dg_aot
from support import FP8, error


def tiny_model():
    """Every token takes all experts, so that rounding changes no choice."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", hidden_size=128, intermediate_size=272, moe_intermediate_size=144,
        num_experts=4, num_experts_per_tok=4, mlp_only_layers=[0], num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=1, head_dim=64, vocab_size=96, use_cache=False,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()


def batch(seed=0):
    torch.manual_seed(seed)
    return torch.randint(96, (2, 75))


def gradients_of(model, tokens):
    model.zero_grad()
    model(tokens, labels=tokens).loss.backward()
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


def _sharded(model, param_dtype=None):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for layer in *model.model.layers, model:
        fully_shard(layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype))
    return model


def _replicated(model):
    """Gloo cannot broadcast FP8."""
    has_fp8 = any(weight.dtype == FP8 for weight in model.parameters())
    return torch.nn.parallel.DistributedDataParallel(model, init_sync=not has_fp8)


if __name__ == "__main__":
    rank, os.environ["GLOO_SOCKET_IFNAME"] = int(sys.argv[2]), "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{sys.argv[1]}/store", world_size=2, rank=rank
    )
    for way, wrap in ("DDP", _replicated), ("FSDP2", _sharded):
        for new in _trainable, _frozen:
            first, second = (gradients_of(new(), batch(seed)) for seed in (0, 1))
            for name, part in gradients_of(wrap(new()), batch(rank)).items():
                whole = part.full_tensor() if way == "FSDP2" else part
                assert error(whole, (first[name] + second[name]) / 2) < 1e-5, (way, name)
        print(way)
    for skip in "experts", "*_proj":
        with pytest.raises(dg_aot.InputTypeError, match="leave out the policy's param_dtype"):
            gradients_of(_sharded(_frozen(skip), torch.bfloat16), batch())
        with pytest.raises(dg_aot.InputTypeError, match="param_dtype"), torch.no_grad():
            _sharded(_frozen(skip), torch.bfloat16)(batch())
    torch.distributed.destroy_process_group()
