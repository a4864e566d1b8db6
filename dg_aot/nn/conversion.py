"""Swaps a model's linear layers and experts for FP8 ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from dg_aot.activity import log
from dg_aot.dispatch.operands import E8M0_TYPES, FP8
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.formats import NARROW_BLOCK, WEIGHT_BLOCK, WEIGHT_BLOCKS, Block, checked_block
from dg_aot.nn import keeping, readers, recovery, sources
from dg_aot.nn.checkpoint import Checkpoint, checkpoints, settings_of
from dg_aot.nn.forms import Stored
from dg_aot.nn.scales import exactly_in
from dg_aot.nn.trainable import Trainable
from dg_aot.nn.weights import quantized
from dg_aot.tables.models.quantization import blocks_in

Skip = str | Iterable[str] | Callable[[str, nn.Module], bool] | None

_ROUTERS = ("gate", "router", "shared_expert_gate")


@dataclass(frozen=True)
class Report:
    converted: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The layers that were left, each with the reason."""

    def __str__(self) -> str:
        lines = [f"converted {len(self.converted)} layers, and left {len(self.skipped)}"]
        return "\n".join(lines + [f"  {name}: {why}" for name, why in self.skipped.items()])


def convert(
    model: nn.Module,
    skip: Skip = None,
    *,
    pow2_scales: bool | None = None,
    block: Block | None = None,
    trainable: bool = False,
) -> Report:
    """Replaces layers in place, on their devices. If it refuses the model, it changes nothing.

    `skip` holds names or shell patterns, each matching whole parts of a layer's dotted name; or it
    is a function of the name and the layer. `pow2_scales` follows the model's config by default.
    `block` is for float weights, and is 128×128 by default. FP8 weights keep their own.

    With `trainable` the float weights stay, and the layers quantise them at each call.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if sources.weight_names(model):
        raise InputValueError("model is one layer, which cannot replace itself; use from_float")
    block = block if block is None else checked_block(block, WEIGHT_BLOCKS)
    if trainable:
        _check_trainable(model, block)
    origins = checkpoints(model, loaded=True)
    report = _plan(model, skip, origins, loaded=not trainable)
    for repair in recovery.repairs(model, origins, report.skipped):
        repair()
    settings = [settings_of(model), *(origin.settings for origin in origins.values())]
    asks_for_pow2 = any(each.get("scale_fmt") == "ue8m0" for each in settings)

    def has_pow2(layer: nn.Module, weights: Iterable[Stored | None] = ()) -> bool:
        if pow2_scales is not None:
            return bool(pow2_scales)
        if isinstance(layer, Trainable):
            return layer.pow2_scales
        return asks_for_pow2 or any(map(_is_mx, weights))

    if trainable:
        for layer in map(model.get_submodule, report.converted):
            sources.make_trainable(layer, has_pow2(layer))
        return report
    named = [each for one in settings for each in blocks_in(one) if each in WEIGHT_BLOCKS]
    if block and named and block not in named:
        log.warning(
            "block is %s, but the checkpoint's FP8 weights keep theirs, %s", block, named[0]
        )
    block = block or (named or [WEIGHT_BLOCK])[0]
    # One layer at a time, so that each float weight is freed before the next is quantised.
    for names in _places(model, report):
        old = model.get_submodule(names[0])
        found = {
            w: recovery.fp8_weight(origins, names[0], old, w) for w in sources.weight_names(old)
        }
        pow2 = has_pow2(old, found.values())
        own = next((weight.block for weight in found.values() if weight), block)
        weights = [found[w] or quantized(getattr(old, w).detach(), own, pow2) for w in found]
        new = sources.replacement(old, weights, pow2)
        for name in names:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, new)
    sources.leave_compressed_tensors(model)
    for name in report.skipped:
        model.get_submodule(name).register_load_state_dict_pre_hook(sources.widen_state)
    return report


def _check_trainable(model: nn.Module, block: Block | None) -> None:
    if block not in (None, WEIGHT_BLOCK):
        raise InputValueError(f"block is {block}, but trainable=True needs {WEIGHT_BLOCK}")
    for name, weight in model.named_parameters():
        if weight.dtype == FP8:
            raise InputValueError(
                f"{name} is in FP8, but trainable=True needs float weights; load the model "
                "dequantised, or leave trainable out and train an adapter"
            )


def _places(model: nn.Module, report: Report) -> Iterable[list[str]]:
    """The names of each layer that is converted."""
    places: dict[int, list[str]] = {}
    for name in report.converted:
        places.setdefault(id(model.get_submodule(name)), []).append(name)
    return places.values()


def _is_mx(weight: Stored | None) -> bool:
    """32-wide scales that are powers of two, as those of the activations then are."""
    if weight is None or weight.block[1] != NARROW_BLOCK:
        return False
    return exactly_in(weight.scale, E8M0_TYPES[0]) is not None


def plan(model: nn.Module, skip: Skip = None, *, loaded: bool = True) -> Report:
    """What `convert` would do. Unless `loaded`, weights on the meta device are no obstacle."""
    return _plan(model, skip, checkpoints(model, loaded), loaded)


def _plan(model: nn.Module, skip: Skip, origins: dict[str, Checkpoint], loaded: bool) -> Report:
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if sources.weight_names(module)}
    kept = keeping.find(model, layers, origins)
    read = readers.find(model, {layer: sources.candidate(layer) for layer in layers.values()})
    is_skipped = skip if callable(skip) else _matcher(skip, modules)
    owners: dict[int, dict[int, str]] = {}
    for name, module in modules.items():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(id(parameter), {})[id(module)] = name
    heads = [
        module.get_output_embeddings()  # type: ignore[operator]
        for module in (model, *(origin.model for origin in origins.values()))
        if hasattr(module, "get_output_embeddings")
    ]

    def reason_to_leave(name: str, module: nn.Module) -> str | None:
        parent_name, _, child = name.rpartition(".")
        parent = modules[parent_name]
        if is_skipped(name, module):
            return "it matches `skip`"
        if any(module is head for head in heads):
            return "it is the output head, whose rounding shows in every token"
        if child in _ROUTERS and hasattr(parent, "experts"):
            return "it is a router, whose rounding would change the choice of experts"
        if name in kept:
            return kept[name]
        for weight_name in sources.weight_names(module):
            for owner, other in owners.get(id(getattr(module, weight_name, None)), {}).items():
                if owner != id(module):
                    return f"its weight is tied to {other or 'the model'}"
        if module in read and not sources.shows_fp8(module):
            return read[module]
        return sources.obstacle(name, module, loaded)

    report = Report()
    for name, module in modules.items():
        reason = reason_to_leave(name, module) if name in layers else sources.foreign_kind(module)
        if reason:
            report.skipped[name] = reason
        elif name in layers:
            report.converted.append(name)
    return report


def _matcher(
    skip: str | Iterable[str] | None, names: Iterable[str]
) -> Callable[[str, nn.Module], bool]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    patterns = [] if skip is None else patterns

    def matches(name: str, pattern: object) -> bool:
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InputTypeError(f"skip holds {pattern!r}, but takes names, patterns or a function")
        if not any(matches(name, pattern) for name in names):
            log.warning("skip holds %r, which matches no module of the model", pattern)
    return lambda name, module: any(matches(name, pattern) for pattern in patterns)
