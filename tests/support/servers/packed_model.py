"""Small checkpoints in MXFP4, INT4, NVFP4 and MXFP8, each with its exact weights beside it."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

import dg_aot
from support import FP8, widened
from support.checkpoints import BLOCK_FP8
from support.mx_cases import MAGNITUDES, checkpoint, gated
from support.servers.served_model import EXPERTS, HIDDEN, TOP_K, VOCABULARY

_E8M0 = {"type": "float", "group_size": 32, "scale_dtype": "torch.uint8"}
_FP8_TOKENS = _E8M0 | {"num_bits": 8, "strategy": "group", "dynamic": True, "symmetric": True}
_E8M0_TYPE = torch.float8_e8m0fnu
_GROUPS = {
    "int4": ("pack-quantized", {"type": "int", "group_size": 32}),
    "int4-128": ("pack-quantized", {"type": "int", "group_size": 128}),
    "mxfp4": ("mxfp4-pack-quantized", _E8M0),
    "mxfp8": ("mxfp8-quantized", _E8M0 | {"num_bits": 8}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"type": "float", "group_size": 16, "strategy": "tensor_group"},
    ),
}
_SIZES = {
    "hidden_size": HIDDEN, "vocab_size": VOCABULARY, "num_experts_per_tok": TOP_K,
    "num_attention_heads": 4, "max_position_embeddings": 1024, "initializer_range": 0.04,
}  # fmt: skip
V4_LIMIT = 1.0  # low enough to clamp
_PROJECTION = r"_proj\.weight$"


def compressed(targets, ignore=("lm_head", r"re:.*\.gate$")):
    """The settings of compressed-tensors, for a format under each target."""
    groups = {}
    for target, format in targets.items():
        packing, own = _GROUPS[format]
        weights = {"num_bits": 4, "strategy": "group", "symmetric": True, "dynamic": False} | own
        tokens = _FP8_TOKENS if format == "mxfp8" else None
        groups[f"group_{len(groups)}"] = {
            "targets": [target], "format": packing, "weights": weights, "input_activations": tokens,
        }  # fmt: skip
    return {
        "quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore),
        "format": packing if len(groups) == 1 else "mixed-precision",
    }  # fmt: skip


def packed(format, n, k, spelling="compressed"):
    """A random matrix: its tensors by the ends of their names, and its values."""
    if format.startswith("mx"):
        stored = checkpoint(format, n, k)
        is_packed = (format, spelling) == ("mxfp4", "compressed")
        scale = "weight_scale_inv" if spelling == "fp8" else "weight_scale"
        return {"weight" + "_packed" * is_packed: stored.data, scale: stored.scale}, stored.values()
    codes, group = torch.randint(16, (n, k)), _GROUPS[format][1]["group_size"]
    data, scale = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), 0.5 + torch.rand(n, k // group)
    if format != "nvfp4":
        scale = (scale / (5 * k**0.5)).bfloat16()
        tensors = {"weight_packed": data.view(torch.int32), "weight_shape": torch.tensor([n, k])}
        values = (codes - 8) * scale.double().repeat_interleave(group, 1)
        return tensors | {"weight_scale": scale}, values
    # Each projection has a global scale of its own, far from that of the one fused with it.
    size = 4.0 ** torch.randint(4, ())
    scale, factor = (size * scale).to(FP8), 1 / (3 * size * k**0.5)
    table = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], dtype=torch.float64)
    values = table[codes] * scale.double().repeat_interleave(group, 1) * factor
    if spelling == "modelopt":
        tensors = {"weight": data, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
    else:
        tensors = {"weight_packed": data, "weight_global_scale": 1 / factor[None]}
    return tensors | {"weight_scale": scale}, values


def _write(folder, model, replace, settings, **config):
    """`replace` gives a tensor's stand-ins in the checkpoint and its exact values, or None."""
    model.save_pretrained(folder / "exact")
    exact, state = load_file(folder / "exact/model.safetensors"), {}
    for name, value in exact.items():
        stored, exact[name] = replace(name, value) or ({name: value.clone()}, value)
        state |= stored
    floats = {name: value.float().contiguous() for name, value in exact.items()}
    save_file(floats, folder / "exact/model.safetensors")
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "exact/config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def _replacing(formats, spelling="compressed"):
    """For the weights that match each regular expression."""

    def replace(name, value):
        for pattern, format in formats.items():
            if re.search(pattern, name):
                tensors, values = packed(format, *value.shape, spelling)
                return {name.removesuffix("weight") + end: t for end, t in tensors.items()}, values
        return None

    return replace


def _model(kind, **keys):
    config = transformers.AutoConfig.for_model(kind, **_SIZES | keys)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _qwen(layers):
    return _model(
        "qwen3_moe", moe_intermediate_size=256, num_experts=EXPERTS, norm_topk_prob=True,
        num_hidden_layers=layers, num_key_value_heads=2, head_dim=128,
    )  # fmt: skip


def mixed(folder, *formats):
    """Qwen3-MoE from compressed-tensors, with a layer in each format."""
    settings = compressed({rf"re:.*layers\.{i}\..*_proj$": f for i, f in enumerate(formats)})
    patterns = {rf"layers\.{i}\..*{_PROJECTION}": format for i, format in enumerate(formats)}
    return _write(folder, _qwen(len(formats)), _replacing(patterns), settings)


def fp4(folder):
    """NVFP4 and MXFP4 for SGLang. Its Kimi-K3 drops `_packed` from MXFP4 experts' names, which
    its Qwen3-MoE needs too, and does not do."""
    path = mixed(folder, "nvfp4", "mxfp4") / "model.safetensors"
    state = {
        re.sub(r"(layers\.1\..*experts.*)_packed", r"\1", name): value.clone()
        for name, value in load_file(path).items()
    }
    save_file(state, path)
    return folder


def modelopt(folder, format):
    settings = {"quant_method": "modelopt", "quant_algo": format.upper(), "kv_cache_scheme": None}
    settings |= {"ignore": ["lm_head", "model.layers.0.mlp.gate"], "group_size": 16}
    return _write(folder, _qwen(1), _replacing({_PROJECTION: format}, "modelopt"), settings)


def mxfp8(folder):
    """As MiniMax-M3 spells it."""
    settings = {"quant_method": "mxfp8", "activation_scheme": "dynamic"}
    settings |= {"weight_block_size": [1, 32], "ignored_layers": ["model.layers.0.mlp.gate"]}
    return _write(folder, _qwen(1), _replacing({_PROJECTION: "mxfp8"}, "fp8"), settings)


def gpt_oss(folder):
    """Its experts are 5 groups wide, so the second of two ranks has padding."""
    model = _model(
        "gpt_oss", intermediate_size=160, num_local_experts=EXPERTS, num_hidden_layers=2,
        num_key_value_heads=2, max_position_embeddings=131072, sliding_window=1024,
        swiglu_limit=7.0,
    )  # fmt: skip

    def replace(name, value):
        if name.endswith("sinks"):  # which torch's attention lacks
            return {name: torch.full_like(value, -30)}, torch.full_like(value, -30)
        if name.endswith("_proj_bias"):
            bias = (torch.randn(value.shape) / 2).bfloat16()
            return {name: bias}, bias
        if name.endswith("_proj"):
            stored = checkpoint("mxfp4", *value.mT.shape)
            stored.scale.add_(2) if "gate_up" in name else stored.scale.sub_(3)  # so it clamps
            blocks = stored.data.unflatten(-1, (-1, 16))
            return {f"{name}_blocks": blocks, f"{name}_scales": stored.scale}, stored.values().mT
        return None

    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return _write(folder, model, replace, {"quant_method": "mxfp4", "modules_to_not_convert": kept})


def kimi(folder):
    """Kimi-K2.5's language model: DeepSeek-V3's, with only its routed experts in INT4."""
    model = _model(
        "deepseek_v3", num_hidden_layers=2, first_k_dense_replace=1, intermediate_size=256,
        moe_intermediate_size=256, n_routed_experts=EXPERTS, n_group=1, topk_group=1,
        num_attention_heads=16, num_key_value_heads=16, q_lora_rank=128, routed_scaling_factor=1.0,
        topk_method="noaux_tc", scoring_func="sigmoid", moe_layer_freq=1,
        rope_parameters={
            "rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": 1024,
            "rope_theta": 10000.0,
        },
    )  # fmt: skip
    kept = (
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    )
    replace = _replacing({rf"\.experts\..*{_PROJECTION}": "int4"})
    return _write(folder, model, replace, compressed({"Linear": "int4"}, kept))


def fp4_experts(folder):
    """Qwen3-MoE in DeepSeek-V4's formats, which SGLang then loads as it does those."""
    experts = _replacing({rf"\.experts\..*{_PROJECTION}": "mxfp4"}, "fp8")

    def replace(name, value):
        if found := experts(name, value):
            data, scale = found[0].values()
            own = data.view(torch.int8), scale.view(_E8M0_TYPE)
            return dict(zip(found[0], own, strict=True)), found[1]
        if name.endswith("_proj.weight"):
            pair = dg_aot.quantize(value, (128, 128))
            return {name: pair[0], f"{name}_scale_inv": pair[1]}, widened(pair)
        return None

    return _write(folder, _qwen(1), replace, BLOCK_FP8 | {"routed_experts_quant_method": "mxfp4"})


def deepseek_v4(folder):
    """Two layers with DeepSeek-V4-Flash's attention, under the names of its own checkpoint."""
    state, exact, rank, copies = {}, {}, 1024, 4

    def plain(name, *shape, gain=1.0, dtype=torch.bfloat16):
        values = gain * torch.randn(shape) / shape[-1] ** 0.5 if shape[1:] else torch.ones(shape)
        state[name] = values.to(dtype)

    def fp8(name, n, k):
        state[f"{name}.weight"] = (torch.randn(n, k) * 32 / k**0.5).to(FP8)
        state[f"{name}.scale"] = torch.full((n // 128, k // 128), 1 / 32).to(_E8M0_TYPE)

    def connections(name, rows, scales):
        plain(f"{name}_fn", rows, copies * HIDDEN, dtype=torch.float32)
        state[f"{name}_base"], state[f"{name}_scale"] = torch.zeros(rows), torch.ones(scales)

    plain("embed.weight", VOCABULARY, HIDDEN, gain=HIDDEN**0.5)
    plain("norm.weight", HIDDEN), plain("head.weight", VOCABULARY, HIDDEN)
    connections("hc_head", copies, 1)
    for at in "layers.0", "layers.1":
        for part in "attn", "ffn":
            plain(f"{at}.{part}_norm.weight", HIDDEN)
            connections(f"{at}.hc_{part}", copies * (copies + 2), 3)
        fp8(f"{at}.attn.wq_a", rank, HIDDEN), plain(f"{at}.attn.q_norm.weight", rank)
        fp8(f"{at}.attn.wkv", 512, HIDDEN), plain(f"{at}.attn.kv_norm.weight", 512)
        fp8(f"{at}.attn.wq_b", 64 * 512, rank), fp8(f"{at}.attn.wo_a", 8 * 128, 8 * 512)
        fp8(f"{at}.attn.wo_b", HIDDEN, 8 * 128), plain(f"{at}.ffn.gate.weight", EXPERTS, HIDDEN)
        state[f"{at}.attn.attn_sink"] = torch.zeros(64)
        state[f"{at}.ffn.gate.bias"] = torch.zeros(EXPERTS)
        for name, shape in {"w1": (256, HIDDEN), "w3": (256, HIDDEN), "w2": (HIDDEN, 256)}.items():
            fp8(f"{at}.ffn.shared_experts.{name}", *shape)
            for stem in (f"{at}.ffn.experts.{e}.{name}" for e in range(EXPERTS)):
                stored = checkpoint("mxfp4", *shape)
                state[f"{stem}.weight"] = stored.data.view(torch.int8)
                state[f"{stem}.scale"] = stored.scale.view(_E8M0_TYPE)
                exact[f"{stem}.weight"] = stored.values().float()
    (folder / "exact").mkdir(parents=True)
    save_file(state, folder / "model.safetensors")
    save_file(exact, folder / "exact/model.safetensors")  # only the experts
    config = _SIZES | {
        "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4",
        "dtype": "bfloat16", "expert_dtype": "fp4", "num_hidden_layers": 2, "num_hash_layers": 0,
        "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": rank,
        "qk_rope_head_dim": 64, "o_groups": 8, "o_lora_rank": 128, "compress_ratios": [0, 0],
        "n_routed_experts": EXPERTS, "moe_intermediate_size": 256, "swiglu_limit": V4_LIMIT,
        "topk_method": "noaux_tc", "num_nextn_predict_layers": 0, "hc_mult": copies,
        "quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"},
    }  # fmt: skip
    usual = transformers.AutoConfig.for_model("deepseek_v4").to_dict()
    usual = {key: value for key, value in usual.items() if isinstance(value, (int, float, str))}
    stretch = {"type": "yarn", "factor": 1, "original_max_position_embeddings": 1024}
    (folder / "config.json").write_text(json.dumps(usual | config | {"rope_scaling": stretch}))
    return folder


WRITERS = {
    "deepseek-v4": deepseek_v4,
    "fp4-experts": fp4_experts,
    "gpt-oss": gpt_oss,
    "kimi": kimi,
    "mxfp8": mxfp8,
    "modelopt-nvfp4": lambda folder: modelopt(folder, "nvfp4"),
    "modelopt-mxfp8": lambda folder: modelopt(folder, "mxfp8"),
    "fp4": fp4,
    "four-bit": lambda folder: mixed(folder, "int4-128", "nvfp4", "mxfp4"),
    **{name: lambda folder, name=name: mixed(folder, name[3:]) for name in ("ct-int4", "ct-mxfp8")},
}


def write(name, parent):
    """The checkpoint holds another of its kind, `other`, to reload."""
    for seed, folder in enumerate((parent / name, parent / name / "other")):
        torch.manual_seed(seed)
        WRITERS[name](folder)
    return parent / name


def exact_experts(exact, layer, x, ids, factors):
    """`exact` is the state dict in the checkpoint's folder of that name."""
    stem = next(key for key in exact if re.search(rf"layers\.{layer}\.\w+\.experts\.", key))
    stem, x, total = stem[: stem.index("experts.")] + "experts", x.double().cpu(), 0
    for e in range(EXPERTS):
        if f"{stem}.gate_up_proj" in exact:
            names = "gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"
            first, first_bias, second, bias = (exact[f"{stem}.{n}"][e].double() for n in names)
            wide = x @ first + first_bias
            out = gated(torch.cat([wide[:, ::2], wide[:, 1::2]], 1), "swiglu_oai") @ second + bias
        else:
            is_v4 = f"{stem}.0.w1.weight" in exact
            names = ("w1", "w3", "w2") if is_v4 else ("gate_proj", "up_proj", "down_proj")
            gate, up, down = (exact[f"{stem}.{e}.{name}.weight"].double() for name in names)
            out = gated(x @ torch.cat([gate, up]).T, limit=V4_LIMIT if is_v4 else None) @ down.T
        total += (factors * (ids == e)).sum(1, keepdim=True).cpu() * out
    return total
