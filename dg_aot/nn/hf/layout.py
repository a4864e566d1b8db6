"""How transformers names and splits a model's tensors in a checkpoint."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.errors import UnsupportedError

INSTEAD = "save model.state_dict() with safetensors or torch.save instead"


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is one of transformers' models. It imports nothing."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, base)


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def plain_config(config: Any) -> Any:
    config = copy.deepcopy(config)
    for holder in config, config.get_text_config():
        vars(holder).pop("quantization_config", None)
    return config


def blank_of(model: Any) -> Any:
    """The model as `from_pretrained` will build it, with no weights."""
    try:
        with torch.device("meta"):
            return type(model)(plain_config(model.config))
    except Exception as error:
        raise UnsupportedError(
            f"{type(model).__name__} cannot be built from its config alone ({error}), so nothing "
            f"shows that its checkpoint would load; {INSTEAD}"
        ) from error


class Layout:
    """The family's original layout, in which each expert usually has its own three matrices."""

    def __init__(self, model: Any, original: bool = True) -> None:
        steps = []
        if original:
            from transformers.conversion_mapping import get_model_conversion_mapping

            steps = get_model_conversion_mapping(model, add_legacy=False)
        self._model = copy.copy(model)
        # A prefix is only taken off while loading, and need not be put back.
        self._model._weight_conversions = [s for s in steps if type(s).__name__ != "PrefixChange"]

    def rearranged(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self._model._weight_conversions:
            return state
        from transformers.core_model_loading import revert_weight_conversion

        result: dict[str, Tensor] = revert_weight_conversion(self._model, state)
        return result

    def rows(self, key: str, shape: Sequence[int]) -> dict[str, range]:
        """The checkpoint's keys for a weight, in order, each with its rows of `view(-1, K)`.

        It is empty where the checkpoint transposes or reorders the weight.
        """
        # Two columns, since some of transformers' steps squeeze a single one away.
        numbers = torch.arange(prod(shape[:-1]), device="cpu").view(*shape[:-1], 1)
        numbers = numbers.expand(*shape[:-1], 2)
        try:
            parts = self.rearranged({key: torch.empty(tuple(shape), device="meta")})
            numbered = self.rearranged({key: numbers})
        except Exception:  # a step needs other tensors beside this one, or its true width
            return {}
        found = {}
        for name, part in parts.items():
            rows = numbered[name][..., 0].flatten()
            is_whole = part.shape == (*numbered[name].shape[:-1], shape[-1])
            if not is_whole or not len(rows) or not bool((rows.diff() == 1).all()):
                return {}
            found[name] = range(int(rows[0]), int(rows[-1]) + 1)
        return dict(sorted(found.items(), key=lambda item: item[1].start))
