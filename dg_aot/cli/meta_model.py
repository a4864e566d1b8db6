"""A model's layers, from the model itself: transformers builds it with no weights."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import re
import sys
import warnings
from typing import TYPE_CHECKING, Any

from dg_aot.errors import TableError, UnsupportedError
from dg_aot.tables.models.experts import joined_experts, stacked_experts
from dg_aot.tables.models.layers import HEAD_COUNTS, Layer, Note, starred
from dg_aot.tables.models.roles import is_head_or_router
from dg_aot.tables.reader import Section

if TYPE_CHECKING:
    from torch import nn

MAX_LAYERS = 1024
MAX_EXPERTS = 65536
MAX_MODULES = 50_000

_LIMITS = {
    re.compile(r"(?!max_).*(layers?|depths?|blocks)(?<!per_layer)$"): MAX_LAYERS,
    re.compile(r".*experts$"): MAX_EXPERTS,
}
# These name code to fetch or to run, or how the weights are stored. None changes a shape.
_IGNORED_KEYS = re.compile(r"auto_map|quantization_config|.*_implementation.*")


def built_layers(config: Section, fused: bool, note: Note) -> list[Layer]:
    """For a server, all but the head and the routers. Else, those that `convert` replaces."""
    model = build(config)
    from torch import nn

    from dg_aot.checkpoints.checkpoint import Checkpoint
    from dg_aot.nn.hf.recovery import Recovery
    from dg_aot.nn.plan import plan

    modules = dict(model.named_modules())
    if fused:
        head = model.get_output_embeddings()
        names = [n for n, m in modules.items() if m is not head and not is_head_or_router(n)]
    else:
        report = plan(Recovery(model, Checkpoint(model)), None, None)
        names = [name for name in report.converted if name in modules]
        for name, why in report.skipped.items():
            if not is_head_or_router(name):
                note(f"{starred(name)} is left out, as convert leaves it: {why}")

    layers, stacks = [], {}
    for name in names:
        module = modules[name]
        weights = {key: value.shape for key, value in module.named_parameters(recurse=False)}
        if isinstance(module, nn.Linear):
            (n, k), groups = module.weight.shape, getattr(module, "n_groups", 1)
            layers.append(Layer(name, n, k, _heads(name, modules), groups=groups))
        elif type(module).__name__ == "Conv1D":
            k, n = weights["weight"]
            layers.append(Layer(name, n, k, _heads(name, modules)))
        for key, shape in weights.items():
            if len(shape) == 3:
                stacks[f"{name}.{key}".removesuffix(".weight")] = shape
    hidden = _size(model.config.get_text_config(), "hidden_size")
    return [*(joined_experts(layers) if fused else layers), *stacked_experts(stacks, hidden)]


def _heads(name: str, modules: dict[str, nn.Module]) -> int:
    """The count of query heads nearest to the layer, on a module or in its config."""
    while name:
        name = name.rpartition(".")[0]
        config = getattr(modules[name], "config", None)
        for owner, key in itertools.product((modules[name], config), HEAD_COUNTS):
            if count := _size(owner, key):
                return count
        if config is not None:
            break
    return 0


def _size(owner: object, key: str) -> int:
    """0 if there is none. A config raises an error of its own for a key that varies by layer."""
    with contextlib.suppress(Exception):
        return operator.index(getattr(owner, key))
    return 0


def build(config: Section) -> Any:
    """Runs only transformers' own code, and fetches nothing."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        values = _cleaned(config, config.values)
    except RecursionError:
        config.fail("is nested too deeply")
    try:
        import transformers
    except ImportError as error:
        raise UnsupportedError(f"transformers cannot be imported ({error})") from None
    import torch
    from torch.nn.modules.module import register_module_module_registration_hook

    from dg_aot.checkpoints.layout import model_class

    made = itertools.count(1)

    def count_module(*_: object) -> None:
        if next(made) > MAX_MODULES:
            config.fail(f"its model has over {MAX_MODULES} modules, which is the limit")

    version = f"transformers {transformers.__version__}"
    transformers.logging.set_verbosity_error()
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(sys.stderr),
            register_module_module_registration_hook(count_module),
            torch.device("meta"),
        ):
            warnings.simplefilter("ignore")
            if kind := model_class(values):
                values.pop("model_type", None)
                return kind(kind.config_class(**values, attn_implementation="eager"))
    except TableError:
        raise
    except Exception as error:  # a model's constructor can raise anything at a bad config
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise UnsupportedError(f"{version} cannot build it ({cause})") from None
    raise UnsupportedError(f"{version} does not know it")


def config_defaults(model_type: str) -> dict[str, Any]:
    """Empty if transformers is missing, or has no such type."""
    with contextlib.suppress(ImportError, ValueError):
        import transformers

        return dict(transformers.AutoConfig.for_model(model_type).to_dict())
    return {}


def _cleaned(config: Section, value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):  # as transformers saves them
            return float(value["__float__"])
        kept = (key for key in value if not _IGNORED_KEYS.fullmatch(key))
        return {key: _cleaned(config, value[key], key) for key in kept}
    if isinstance(value, list):
        return [_cleaned(config, item, key) for item in value]
    if isinstance(value, int):
        for pattern, limit in _LIMITS.items():
            if value > limit and pattern.match(key):
                config.fail(f"{key[:60]} is {value}, over the limit of {limit}")
    return value
