"""Which of a checkpoint's matrices become FP8, by the rules of `convert` and `save_pretrained`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from dg_aot.checkpoints.shards import Entry
from dg_aot.dispatch.operands import FP8
from dg_aot.errors import InputValueError, UnsupportedError
from dg_aot.formats import PER_ROW, PLAIN_ACTIVATIONS, WEIGHT_BLOCK, Block, scale_shape
from dg_aot.nn.hf import saving, sources
from dg_aot.nn.hf.checkpoint import STORED_FLOATS, checkpoints
from dg_aot.nn.hf.forms import Form, Stored, with_float_layers
from dg_aot.nn.hf.gates import gate_of
from dg_aot.nn.hf.layout import Layout, layer_of
from dg_aot.nn.plan import Names, Report, plan
from dg_aot.tables.models.roles import FUSIONS, block_and_child, role_of


class Choice(NamedTuple):
    block: Block
    matrices: dict[str, list[str]]
    """Each tensor to quantise, with all that make one matrix with it in the model."""
    form: Form
    report: Report


def choose(
    model: Any, entries: Mapping[str, Entry], block: Block | None, skip: Names, include: Names
) -> Choice:
    """`model` is on the meta device. Without a `block`, one is chosen that suits all layers."""
    target = sources.Target(needs_values=False)
    report, layout = plan(model, skip, include, checkpoints(model, False), target), Layout(model)
    left, shapes = dict(report.skipped), dict[str, torch.Size]()
    rows: dict[str, dict[str, range]] = {}
    for name in report.converted:
        layer = model.get_submodule(name)
        own = {f"{name}.{key}": getattr(layer, key).shape for key in sources.weight_names(layer)}
        found = {key: layout.rows(key, shape) for key, shape in own.items()}
        if reason := _obstacle(model, layer, found):
            left[name] = reason
        else:
            shapes |= own
            rows |= found
    left |= dict(_fused_with(left, [layer_of(key) for key in shapes]))
    shapes = {key: shape for key, shape in shapes.items() if layer_of(key) not in left}
    taken = list(dict.fromkeys(map(layer_of, shapes)))
    share = sum(shape.numel() for shape in shapes.values()) / (model.num_parameters() or 1)
    report = Report(taken, left, share)
    if not taken:
        raise UnsupportedError(f"no layer can be stored as FP8: {report}")

    matrices: dict[str, list[str]] = {}
    for key, shape in shapes.items():
        together: dict[int, list[str]] = defaultdict(list)
        for name, part in rows[key].items():
            stored = _stored_name(model, entries, name, (len(part), shape[-1]))
            matrices[stored] = together[part.start // shape[-2]]
            matrices[stored].append(stored)
    block = _checked_block(block, {name: entries[name].shape for name in matrices})
    weights = {key: _blank_weight(shape, block) for key, shape in shapes.items()}
    places, form = saving.placed(model, model, layout, weights, False)
    if unfit := [key for key in weights if key not in places]:
        raise UnsupportedError(
            f"transformers cannot load {layer_of(unfit[0])} in these blocks; name it in --skip, or "
            "pass --block row"
        )
    return Choice(block, matrices, _with_strangers(form, model, layout, entries), report)


def _obstacle(model: Any, layer: Any, rows: dict[str, dict[str, range]]) -> str | None:
    """Why no standard FP8 checkpoint can hold a layer that `convert` takes."""
    if layer is model.get_output_embeddings():
        return "transformers loads the output head only in float"
    names = [name for each in rows.values() for name in each]
    is_plain = all(rows.values()) and all(name.endswith(".weight") for name in names)
    if not is_plain or sources.is_turned(layer):
        return "its projections are not stored as plain matrices"
    gate = (gate_of(layer) or {}) if len(rows) > 1 else {}
    has_bias = getattr(layer, "down_proj_bias", None) is not None
    if has_bias or gate.get("activation", "silu") not in PLAIN_ACTIVATIONS:
        return "transformers' FP8 experts lack its biases or its activation"
    return None


def _fused_with(left: Mapping[str, str], taken: list[str]) -> Iterator[tuple[str, str]]:
    """The taken layers that a server makes one matrix of, with a layer that is left."""
    blocks: dict[str, dict[str, str]] = defaultdict(dict)
    for name in *left, *taken:
        block, child = block_and_child(name)
        blocks[block][role_of(child)] = name
    for roles in blocks.values():
        rest = dict(roles)
        for _, parts in FUSIONS:
            if all(part in rest for part in parts):
                names = [rest.pop(part) for part in set(parts)]
                for kept in sorted(name for name in names if name in left)[:1]:
                    why = f"the servers fuse it with {kept.rpartition('.')[2]}, which is left"
                    yield from ((name, why) for name in names if name not in left)


def _stored_name(
    model: Any, entries: Mapping[str, Entry], name: str, shape: tuple[int, int]
) -> str:
    spellings = name, name.removeprefix(f"{model.base_model_prefix}.")
    stored = next((each for each in spellings if each in entries), None)
    if stored is None:
        raise InputValueError(
            f"config.json describes {name}, which no file holds; fetch all the model's files, or "
            f"name {layer_of(name)} in --skip"
        )
    if entries[stored].dtype not in STORED_FLOATS or entries[stored].shape != shape:
        raise InputValueError(
            f"{stored} is {entries[stored].dtype} {list(entries[stored].shape)}, but config.json "
            f"describes floats of {list(shape)}; quantise the model's float checkpoint"
        )
    return stored


def _checked_block(block: Block | None, shapes: Mapping[str, tuple[int, ...]]) -> Block:
    """The servers fuse and shard only whole blocks."""
    height, width = (side or 1 for side in block or WEIGHT_BLOCK)
    ragged = [name for name, (n, k) in shapes.items() if n % height or k % width]
    if ragged and block:
        raise UnsupportedError(
            f"{ragged[0]} is {'×'.join(map(str, shapes[ragged[0]]))}, which is no whole number of "
            "blocks; name its layer in --skip, or pass --block row"
        )
    return PER_ROW if ragged else block or WEIGHT_BLOCK


def _blank_weight(shape: torch.Size, block: Block) -> Stored:
    data = torch.empty(shape, dtype=FP8, device="meta")
    return Stored(data, torch.empty(scale_shape(shape, block), device="meta"), block)


def _with_strangers(form: Form, model: Any, layout: Layout, entries: Mapping[str, Entry]) -> Form:
    """Lists the matrices that the model's class lacks, such as a draft layer's, as floats."""
    known = layout.rearranged(dict(model.state_dict()))
    base = f"{model.base_model_prefix}."
    names = [
        layer_of(name)
        for name, entry in entries.items()
        if name.endswith(".weight") and len(entry.shape) == 2
        if name not in known and base + name not in known
    ]
    return with_float_layers(form, names)
