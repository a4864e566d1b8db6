"""Small checkpoints in the 4-bit releases' formats. Each writer returns the exact float state."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import dg_aot
from support import SQUARE, float_cases, widened
from support.causal_lms import small
from support.checkpoints import BLOCK_FP8, stored

E8M0 = torch.float8_e8m0fnu


def _rewritten(folder, model, change, **keys):
    """`change` gives a weight's tensors and their exact values, or None to leave it."""
    model.save_pretrained(folder)
    state, exact = stored(folder)[0], {}
    for key in list(state):
        tensors, exact[key] = change(key, state[key]) or (None, state[key])
        if tensors:
            del state[key]
            state |= tensors
    state = {key: each.clone().contiguous() for key, each in state.items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    for key, value in keys.items():
        config[key] = config[key] | value if key == "text_config" else value
    (folder / "config.json").write_text(json.dumps(config))
    return {key: each.float() for key, each in exact.items()}


def _random(kind, *shape):
    """At about the size of a small model's own weights."""
    weight = float_cases.checkpoint(kind, *shape)
    if kind.format == "mxfp4":
        return weight._replace(scale=weight.scale - 2)
    return weight._replace(global_scale=weight.global_scale[..., :1] / 4)


def write_gpt_oss(folder):
    def change(key, floats):
        if key.endswith("_proj"):
            weight = _random(float_cases.MXFP4, *floats.mT.shape)
            blocks = weight.data.unflatten(-1, (-1, 16))
            return {f"{key}_blocks": blocks, f"{key}_scales": weight.scale}, weight.values().mT
        return None

    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": left}
    return _rewritten(folder, small("gpt_oss"), change, quantization_config=settings)


def write_deepseek_v4(folder):
    def change(key, floats):
        name = key.replace(".weight", ".scale")
        if ".experts." in key:
            weight = _random(float_cases.MXFP4, *floats.shape)
            tensors = {key: weight.data.view(torch.int8), name: weight.scale.view(E8M0)}
            return tensors, weight.values()
        if key.split(".")[-2:-1] in (["w1"], ["w2"], ["w3"], ["wq_b"], ["wo_a"], ["wo_b"]):
            data, scale = dg_aot.quantize(floats, SQUARE, pow2_scales=True)
            return {key: data, name: scale.to(E8M0)}, widened((data, scale))
        return None

    settings = BLOCK_FP8 | {"scale_fmt": "ue8m0"}
    model = small("deepseek_v4", o_groups=2)
    return _rewritten(folder, model, change, quantization_config=settings, expert_dtype="fp4")


def write_modelopt_nvfp4(folder):
    """Each projection has its own global scale."""

    def change(key, floats):
        if not key.endswith("_proj.weight"):
            return None
        weight = _random(float_cases.NVFP4, *floats.shape)
        tensors = {key: weight.data, f"{key}_scale": weight.scale}
        tensors[f"{key}_scale_2"] = weight.global_scale.view(())
        return tensors | {key.replace("weight", "input_scale"): torch.rand(())}, weight.values()

    exact = _rewritten(folder, small("qwen3_moe"), change)
    own = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": own}))
    return exact


def _compressed(scheme, floats):
    """compressed-tensors' own scales and packing, and the values that it unpacks."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    own, state = scheme.weights, {"weight": floats}
    groups = floats.unflatten(1, (-1, own.group_size))
    if own.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(floats.min().float(), floats.max().float())
    ends = groups.amin(-1), groups.amax(-1)
    state["weight_scale"], _ = calculate_qparams(*ends, own, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    packed = compressor.compress(state, scheme)
    return packed, compressor.decompress(dict(packed), scheme)["weight"]


def write_compressed(folder, preset, model=None, targets="_proj.weight", group=None):
    library = pytest.importorskip("compressed_tensors.quantization")
    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = group or scheme.weights.group_size
    scheme.format = "pack-quantized" if "W4" in preset else f"{preset[:5].lower()}-pack-quantized"

    def change(key, floats):
        if targets not in key or not key.endswith("_proj.weight"):
            return None
        packed, values = _compressed(scheme, floats)
        return {key.removesuffix("weight") + name: each for name, each in packed.items()}, values

    left = ["lm_head"]
    if "experts" in targets:
        left += ["re:.*(self_attn|shared_experts|vision|projector).*", r"re:.*mlp\.\w+_proj.*"]
    config = library.QuantizationConfig(
        config_groups={"group_0": scheme},
        ignore=left,
        format=scheme.format,
        quantization_status="compressed",
    )
    keys = {"quantization_config": config.model_dump(mode="json")}
    model = model or small("qwen3_moe")
    keys = {"text_config": keys} if hasattr(model.config, "text_config") else keys
    return _rewritten(folder, model, change, **keys)


def write_kimi_k25(folder):
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "kimi_k25",
        text_config=small("deepseek_v3").config.to_dict(),
        vision_config=vision | {"num_attention_heads": 2},
        projection_hidden_size=64,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    return write_compressed(folder, "W4A16", model, ".experts.", 32)
