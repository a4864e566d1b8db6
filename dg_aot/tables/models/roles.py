"""What a layer does, by its name, and how vLLM and SGLang split and fuse such a layer."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection


class Split(enum.Enum):
    """What one of the tensor-parallel ranks holds."""

    WHOLE = enum.auto()
    OUTPUTS = enum.auto()  # column-parallel
    INPUTS = enum.auto()  # row-parallel
    HALVES = enum.auto()  # its share of the gate, and of up
    KV_HEADS = enum.auto()  # its share of the heads, but at least one
    QKV = enum.auto()
    GROUPS = enum.auto()  # whole blocks of a block-diagonal weight


# Each role's split, and its names in transformers and in checkpoints.
_ATTENTION = {
    "q": (Split.OUTPUTS, "q_proj query wq q q_lin"),
    "k": (Split.KV_HEADS, "k_proj key wk k k_lin"),
    "v": (Split.KV_HEADS, "v_proj value wv v v_lin"),
    "qkv": (Split.QKV, "qkv_proj qkv query_key_value wqkv w_pack c_attn"),
    "output_gate": (Split.OUTPUTS, "g_proj output_gate"),
    # Latent attention
    "q_a": (Split.WHOLE, "q_a_proj wq_a"),
    "q_b": (Split.OUTPUTS, "q_b_proj wq_b"),
    "kv_a": (Split.WHOLE, "kv_a_proj kv_a_proj_with_mqa wkv_a"),
    "kv_b": (Split.OUTPUTS, "kv_b_proj wkv_b"),
    "o_a": (Split.GROUPS, "o_a_proj wo_a"),
    # Gated DeltaNet
    "in_qkvz": (Split.OUTPUTS, "in_proj_qkvz"),
    "in_qkv": (Split.OUTPUTS, "in_proj_qkv"),
    "in_z": (Split.OUTPUTS, "in_proj_z"),
    "in_ba": (Split.OUTPUTS, "in_proj_ba"),
    "b": (Split.OUTPUTS, "in_proj_b b_proj"),
    "a": (Split.OUTPUTS, "in_proj_a"),
    # Kimi Delta Attention
    "f_a": (Split.WHOLE, "f_a_proj"),
    "f_b": (Split.OUTPUTS, "f_b_proj"),
    "g_a": (Split.WHOLE, "g_a_proj"),
    "g_b": (Split.OUTPUTS, "g_b_proj"),
}
_MLP = {
    "gate": (Split.OUTPUTS, "gate_proj w1 wi_0 wgate"),
    "up": (
        Split.OUTPUTS,
        "up_proj w3 wi wi_1 fc1 linear_fc1 linear_1 lin1 c_fc fc_in dense_h_to_4h",
    ),
    "gate_up": (Split.HALVES, "gate_up_proj input_linear"),
}
_OTHERS = {
    "out": (
        Split.INPUTS,
        "o_proj out_proj o out_lin dense proj projection projection_layer o_b_proj wo_b",
    ),
    "down": (
        Split.INPUTS,
        "down_proj w2 fc2 linear_fc2 linear_2 lin2 fc_out dense_4h_to_h output_linear",
    ),
    "out_or_down": (Split.INPUTS, "wo c_proj"),
    "kv": (Split.WHOLE, "kv_proj wkv"),
}
_ROLES = _ATTENTION | _MLP | _OTHERS
_BY_NAME = {name: role for role, (_, names) in _ROLES.items() for name in names.split()}

# Each fused layer's name and parts. A layer goes into the first whose parts are all there.
FUSIONS = (
    ("qkv_proj", ("q", "k", "v")),
    ("qkv_proj", ("q", "k", "k")),  # Gemma 4's values can be its keys
    ("kv_proj", ("k", "v")),
    ("qkv_a_proj", ("q_a", "kv_a")),
    ("qkv_a_proj", ("q_a", "kv")),
    ("kv_gate_proj", ("kv", "gate")),
    ("in_proj_qkvz", ("in_qkv", "in_z")),
    ("in_proj_ba", ("b", "a")),
    ("gate_up_proj", ("gate", "up")),
)
# SGLang does not fuse these in FP8, so a table needs both forms.
VLLM_FUSIONS = (("in_proj_qkvbf", ("q", "k", "v", "b", "f_a")),)

# These put a block's layers side by side, under names that tell their roles.
_RENAMES = (
    (r"\.forget_gate(?=\.)", ""),
    (r"(?<=_proj)\.linear$", ""),
    (r"(?<=attention)\.(self|attention|output)(?=\.)", ""),
    (r"\.intermediate\.dense$", ".fc1"),
    (r"\.output\.dense$", ".fc2"),
    (r"(merger.*)\.mlp\.0$", r"\1.fc1"),
    (r"(merger.*)\.mlp\.2$", r"\1.fc2"),
)
# These layers' splits do not follow from their roles.
_BY_PLACE = {
    r"(indexer|scorer)\.(wq_b|q_b_proj|wk|weights_proj)$": Split.WHOLE,
    r"(indexer|compressor)\.(wkv|kv_proj|wgate|gate_proj)$": Split.WHOLE,
    r"\.(fc[12]_latent_proj|per_layer_input_gate|per_layer_projection)$": Split.WHOLE,
    r"\.(mixer|mamba)\.out_proj$": Split.INPUTS,
    r"multi_modal_projector\.linear_1$": Split.OUTPUTS,
    r"norm\.": None,  # a gated norm's small MLP
}
_HEAD_OR_ROUTER = re.compile(
    r"(^|\.)(lm_head|head|embed_out|gate|(shared_)?expert_gate|\w*router\w*(\.\w+)*)$|^output$"
)
_TOWER = re.compile(r"(?:^|[._])(vision|visual|vit|image|audio|speech|projector)(?=[._])")


def block_and_child(name: str) -> tuple[str, str]:
    """The attention, MLP or other module that a layer is part of, and its name there."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    block, _, child = name.rpartition(".")
    return block, child


def role_of(child: str) -> str:
    """An unknown name is a role of its own."""
    return _BY_NAME.get(child.lower(), f"?{child}")


def split_of(name: str, role: str, siblings: Collection[str]) -> Split | None:
    """None if unknown. A name as plain as `proj` or `fc1` counts only beside its counterpart."""
    for pattern, split in _BY_PLACE.items():
        if re.search(pattern, name):
            return split
    beside = set(siblings)
    known: set[str] = set()
    if beside & _ATTENTION.keys() and beside & {"out", "out_or_down"}:
        known |= {*_ATTENTION, "out", "out_or_down", "gate", *(["kv"] if "q_a" in beside else [])}
    if beside & _MLP.keys() and beside & {"down", "out_or_down"}:
        known |= {*_MLP, "down", "out_or_down"}
    return _ROLES[role][0] if role in known else None


def is_head_or_router(name: str) -> bool:
    """Servers keep both out of FP8."""
    return bool(_HEAD_OR_ROUTER.search(name))


def tower_of(name: str) -> str:
    """A word such as `vision` for a layer outside the language model, and else nothing."""
    found = _TOWER.search(name)
    return found[1] if found else ""
