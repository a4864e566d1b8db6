"""Which layers `convert` takes, and why it leaves the others."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from dg_aot.activity import log
from dg_aot.checkpoints.layout import turn_of
from dg_aot.checkpoints.settings import named_block
from dg_aot.errors import InputTypeError
from dg_aot.formats import Block
from dg_aot.nn.hf import keeping, sources
from dg_aot.nn.hf.recovery import Recovery
from dg_aot.nn.layer import QuantizedModule
from dg_aot.nn.trainable import Trainable
from dg_aot.nn.weight import Weight
from dg_aot.tables.models.layers import starred
from dg_aot.tables.models.quantization import suited_block

Names = str | Iterable[str] | Callable[[str, nn.Module], bool] | None


@dataclass(frozen=True)
class Report:
    converted: list[str]
    skipped: dict[str, str] = field(default_factory=dict)
    """The layers that were left, each with the reason."""
    share: float = 0.0
    """The part of the model's parameters that the converted layers' weights make up."""

    def __str__(self) -> str:
        taken = f"{len(self.converted)} layers, with {self.share:.1%} of the weights"
        lines = [f"converted {taken}, and left {len(self.skipped)}"]
        counts = Counter((starred(name), why) for name, why in self.skipped.items())
        for name, why in self.skipped.items():
            if count := counts.pop((starred(name), why), 0):
                names = f"{starred(name)} ({count} layers)" if count > 1 else name
                lines.append(f"  {names}: {why}")
        return "\n".join(lines)


def plan(
    found: Recovery, skip: Names, include: Names, format: str | None = None, trainable: bool = False
) -> Report:
    """What `convert` would do with `found`'s model."""
    model, target = found.model, sources.Target(format, trainable, found.formats)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if sources.weight_names(module)}
    is_skipped, is_included = _matcher("skip", skip, modules), _matcher("include", include, modules)
    kept, skipped = keeping.find(modules, layers, found.checkpoints) | found.unknown, {}
    adapters = keeping.adapters(modules)
    for name, module in modules.items():
        if name not in layers:
            reason = sources.foreign_kind(module)
        elif is_skipped(name, module):
            reason = "it matches `skip`"
        elif name in adapters:
            reason = "it belongs to an adapter, which trains"
        elif name in kept and not is_included(name, module):
            reason = kept[name]
        else:
            reason = sources.obstacle(name, module, target)
        if reason:
            skipped[name] = reason
    reasons = {id(modules[name]): name for name in skipped}
    for name, layer in layers.items():
        if reasons.get(id(layer), name) != name:
            skipped.setdefault(name, f"it is also {reasons[id(layer)]}, which is left")
    converted = [name for name in layers if name not in skipped]
    sizes = {
        id(each): each.numel()
        for name, each in model.named_parameters()
        if isinstance(each, Weight) or not name.endswith(("_scale", "_scale_inv"))
    }
    weights = [(layers[n], own) for n in converted for own in sources.weight_names(layers[n])]
    taken = {id(sources.parameter(*each)): math.prod(sources.shape_of(*each)) for each in weights}
    return Report(converted, skipped, sum(taken.values()) / (sum((sizes | taken).values()) or 1))


def default_block(found: Recovery, names: Iterable[str]) -> Block:
    """That of the model's other weights, or else one in which these layers can be saved."""
    model, checkpoints = found.model, found.pretrained
    ours = [x.block for x in model.modules() if isinstance(x, QuantizedModule) and not x.format]
    named = (named_block(each.settings) for each in found.checkpoints.values())
    heads = [each.model.get_output_embeddings() for each in checkpoints]
    shapes = [
        sources.shape_of(layer, own)
        for layer in map(model.get_submodule, names if checkpoints else ())
        if not (any(turn_of(layer)) or layer in heads or isinstance(layer, Trainable))
        for own in sources.weight_names(layer)
    ]
    return next(filter(None, [*named, *ours]), None) or suited_block(shapes)


def _matcher(option: str, given: Names, names: Iterable[str]) -> Callable[[str, nn.Module], bool]:
    if callable(given):
        return given
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    patterns = [] if given is None else list(given) if is_many else [given]

    def matches(name: str, pattern: object) -> bool:
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InputTypeError(f"{option} holds {pattern!r}, but takes patterns or a function")
        if not any(matches(name, pattern) for name in names):
            log.warning("%s holds %r, which matches no module of the model", option, pattern)
    return lambda name, module: any(matches(name, pattern) for pattern in patterns)
