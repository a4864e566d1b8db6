"""Which layers `convert` takes, and why it leaves the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from dg_aot.activity import log
from dg_aot.errors import InputTypeError
from dg_aot.nn.hf import keeping, sources
from dg_aot.nn.hf.checkpoint import Checkpoint
from dg_aot.nn.weight import Weight, starred

Names = str | Iterable[str] | Callable[[str, nn.Module], bool] | None


@dataclass(frozen=True)
class Report:
    converted: list[str]
    skipped: dict[str, str] = field(default_factory=dict)
    """The layers that were left, each with the reason."""
    share: float = 0.0
    """The part of the model's parameters that the converted layers' weights make up."""

    def __str__(self) -> str:
        lines = [
            f"converted {len(self.converted)} layers, with {self.share:.1%} of the weights, and "
            f"left {len(self.skipped)}"
        ]
        counts = Counter((starred(name), why) for name, why in self.skipped.items())
        for name, why in self.skipped.items():
            if count := counts.pop((starred(name), why), 0):
                names = f"{starred(name)} ({count} layers)" if count > 1 else name
                lines.append(f"  {names}: {why}")
        return "\n".join(lines)


def plan(
    model: nn.Module,
    skip: Names,
    include: Names,
    origins: Mapping[str, Checkpoint],
    target: sources.Target,
) -> Report:
    """What `convert` would do."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if sources.weight_names(module)}
    is_skipped, is_included = _matcher("skip", skip, modules), _matcher("include", include, modules)
    kept, skipped = keeping.find(modules, layers, origins), {}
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
    weights = {getattr(layers[n], w) for n in converted for w in sources.weight_names(layers[n])}
    sizes = (
        each.numel()
        for name, each in model.named_parameters()
        if isinstance(each, Weight) or not name.endswith(("_scale", "_scale_inv"))
    )
    return Report(converted, skipped, sum(each.numel() for each in weights) / (sum(sizes) or 1))


def _matcher(option: str, given: Names, names: Iterable[str]) -> Callable[[str, nn.Module], bool]:
    if callable(given):
        return given
    patterns = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    patterns = [] if given is None else patterns

    def matches(name: str, pattern: object) -> bool:
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InputTypeError(
                f"{option} holds {pattern!r}, but takes names, patterns or a function"
            )
        if not any(matches(name, pattern) for name in names):
            log.warning("%s holds %r, which matches no module of the model", option, pattern)
    return lambda name, module: any(matches(name, pattern) for pattern in patterns)
