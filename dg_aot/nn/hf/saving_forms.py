"""The config and the tensors that are saved for layers in other blocks than 128×128."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dg_aot.errors import UnsupportedError
from dg_aot.formats import PER_TENSOR
from dg_aot.nn.hf import keeping, sources
from dg_aot.nn.hf.forms import Form, Stored, usual_form, with_float_layers
from dg_aot.nn.hf.layout import INSTEAD
from dg_aot.nn.layer import QuantizedModule


def common_form(
    model: Any, weights: dict[str, Stored], floats: Mapping[str, list[str]], pow2_scales: bool
) -> Form:
    """That of the checkpoint that all `weights` came from, or else the usual one for their block.

    `floats` are the layers that stay in float, each with its spellings. Weights get the form too.
    """
    first = next(iter(weights.values()))
    if first.form and all(
        w.form and w.form.settings == first.form.settings for w in weights.values()
    ):
        form, head = first.form, model.get_output_embeddings()
        listed = keeping.listed_in(
            form.settings | (form.modelopt_file or {}).get("quantization", {})
        )
        layers = {name: model.get_submodule(name) for name in floats}
        floats = {
            name: floats[name]
            for name, layer in layers.items()
            if (sources.weight_names(layer) or isinstance(layer, QuantizedModule))
            and layer is not head
            and not listed.match(floats[name])
        }
    else:
        kinds = {(weight.block, weight.input_scales is not None) for weight in weights.values()}
        if len(kinds) > 1:
            mixed = (f"block={block}{' with static inputs' * static}" for block, static in kinds)
            raise UnsupportedError(f"the model mixes {' and '.join(sorted(mixed))}; {INSTEAD}")
        form = usual_form(first.block, pow2_scales, first.input_scales is not None)
        weights.update({key: weight._replace(form=form) for key, weight in weights.items()})
    return with_float_layers(form, [name for names in floats.values() for name in names])


def tensors_of(key: str, weight: Stored, rows: dict[str, range]) -> dict[str, Tensor]:
    """Parts are copied to the host, since transformers would copy a view on its device."""
    assert weight.form is not None
    height, side, parts = weight.data.shape[-2], weight.block[0] or 1, {}
    data, scales = (t.reshape(-1, *t.shape[-2:]) for t in (weight.data, weight.scale))
    for number, (name, part) in enumerate(rows.items()):
        matrix, start = divmod(part.start, height)
        values = data[matrix, start : start + len(part)]
        parts[name] = values.to("cpu", copy=True) if len(rows) > 1 else values
        scale = scales[matrix]
        if len(scale) > 1:
            scale = scale[start // side : -(-(start + len(part)) // side)]
        if weight.block == PER_TENSOR:
            if not bool((scale == scale[0]).all()):
                raise UnsupportedError(
                    f"{name} has several scales, but is stored with one; {INSTEAD}"
                )
            scale = scale[:1]
        parts |= weight.form.scale.entry(name, scale)
        if slot := weight.form.input_scale:
            if (inputs := weight.input_scales) is None or len(inputs) not in (1, len(rows)):
                raise UnsupportedError(
                    f"{key} has no static scale for each part's input; {INSTEAD}"
                )
            parts |= slot.entry(name, inputs[number % len(inputs)].reshape(1, 1))
    return parts
