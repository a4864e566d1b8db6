"""Finds the layers that a model's code does more with than call, without running it.

Each dotted expression in a module's methods, and in the functions that they name, is followed
through the real objects. Where a weight is read from a local variable, whose value is unknown, the
layer may be any that the module passes around.
"""

from __future__ import annotations

import inspect
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from dg_aot.nn.bytecode import attributes_at, chains

# What is the same for an FP8 weight as for the float one.
_HARMLESS = {"device", "shape", "size", "ndim", "dim", "numel", "nelement", "requires_grad"}
_HARMLESS |= {"is_cuda", "is_cpu", "is_meta", "is_floating_point", "layout", "requires_grad_"}
_LISTS_WEIGHTS = {"parameters", "named_parameters", "state_dict", "_parameters"}
_LOOKS_UP = {"get_submodule", "get_parameter", "_modules", "__dict__"}
_SEARCHES = {"modules", "named_modules", "get_submodule", "get_parameter"}
_LISTS_CHILDREN = {"children", "named_children", "_modules", "__dict__"}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_SETS_UP = re.compile(r"(^|_)(init|initiali[sz]e|reset|tie|resize)(_|$)")
_STANDARD = "|".join(sys.stdlib_module_names)
# Code that only passes calls on, or that treats every model alike.
_LIBRARY = re.compile(
    r"torch(?!\.nn\.modules\.(?!module$|container$))(\.|$)|transformers\.(?!models\.)"
    rf"|(dg_aot|accelerate|compressed_tensors|numpy|{_STANDARD})(\.|$)"
)
_UNKNOWN = object()


@dataclass(frozen=True)
class Candidate:
    """A layer that may be replaced: its weights, and the attributes that would stay."""

    weights: Collection[str]
    kept: Collection[str]


@dataclass
class _Function:
    """What is known of the function that is being read."""

    name: str
    words: Collection[str] = ()
    """Every variable and attribute that it names."""
    searched: set[nn.Module] = field(default_factory=set)
    """The modules whose every descendant it may look up."""
    blind: str | None = None
    """The reason to leave layers, if it reads the weight of one that it does not name."""


def find(model: nn.Module, layers: Mapping[nn.Module, Candidate]) -> dict[nn.Module, str]:
    """Each of `layers` that the model's code would miss, with the reason."""
    reasons: dict[nn.Module, str] = {}
    weights = {name for layer in layers.values() for name in layer.weights}
    readers = {m: _Reader(m, layers, weights, reasons) for m in model.modules() if m not in layers}
    for module, reader in readers.items():
        reader.read()
        if isinstance(getattr(type(module), "dtype", None), property):
            reader.leave_first(module, f"{type(module).__name__} takes its dtype from its weight")
    for module, reader in readers.items():
        if reader.passed:  # it may pass them to any module inside it
            inside = (readers[inner].blind for inner in module.modules() if inner in readers)
            reader.leave(reader.passed, next(filter(None, inside), None))
    return reasons


def warn_of_raw_read(caller: FrameType, name: str, scale_name: str) -> None:
    """Warns if `caller`, which `find` did not see, is taking an FP8 weight for the real one."""
    loaded, *following = attributes_at(caller.f_code, caller.f_lasti) or (None,)
    if loaded == name and {*_HARMLESS, "dtype"}.isdisjoint(following):
        warnings.warn(
            f"dg_aot.nn.convert made this layer's {name} FP8, so its values mean nothing without "
            f"{scale_name}; use dg_aot.dequantize((layer.{name}, layer.{scale_name})), or pass "
            "the layer's name in convert's `skip`",
            stacklevel=3,
        )


@lru_cache(maxsize=1024)
def _entry_points(kind: type) -> list[str]:
    """The class's own public methods, but for those that only set it up."""
    own = [base for base in kind.__mro__ if not _LIBRARY.match(base.__module__)]
    members = {name: member for base in own[::-1] for name, member in vars(base).items()}
    setting_up = {name for name in members if _SETS_UP.search(name)}
    pending = list(setting_up)
    while pending:
        if code := getattr(inspect.unwrap(members[pending.pop()]), "__code__", None):
            called = (members.keys() & code.co_names) - setting_up
            setting_up |= called
            pending += called
    return [name for name in members if not name.startswith("_") and name not in setting_up]


class _Reader:
    """Reads the code of one module."""

    def __init__(
        self,
        module: nn.Module,
        layers: Mapping[nn.Module, Candidate],
        weights: set[str],
        reasons: dict[nn.Module, str],
    ) -> None:
        self.module, self.layers, self.weights, self.reasons = module, layers, weights, reasons
        self.passed: set[nn.Module] = set()
        """The layers that it puts into a variable or hands to a function."""
        self.blind: str | None = None
        """That of the first function to have one."""
        self._seen: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._function = _Function(type(module).__name__)
        self._in_forward = True

    def read(self) -> None:
        module = self.module
        for name in "forward", "__call__":
            self._walk(module, (name,), is_called=True)
        self._reach([*module._forward_pre_hooks.values(), *module._forward_hooks.values()])
        # Other methods go through the whole model to train or edit it, which would leave it all.
        self._in_forward = False
        for name in _entry_points(type(module)):  # type: ignore[arg-type]
            self._walk(module, (name,), is_called=True)

    def leave(self, modules: Iterable[nn.Module], reason: str | None) -> None:
        for module in modules:
            if reason and module in self.layers:
                self.reasons.setdefault(module, reason)

    def leave_first(self, module: nn.Module, reason: str) -> None:
        """Leaves the layer that holds the first float parameter."""
        for inner in module.modules():
            if any(weight.is_floating_point() for weight in inner.parameters(recurse=False)):
                self.leave([inner], reason)
                return

    @cached_property
    def _parents(self) -> dict[str, list[nn.Module]]:
        """The modules inside this one, by the names of their children and private methods."""
        found = defaultdict(list)
        for inner in self.module.modules():
            own = () if _LIBRARY.match(type(inner).__module__) else vars(type(inner))
            for name in *inner._modules, *(name for name in own if re.match("_[^_]", name)):
                if not name.isdigit():
                    found[name].append(inner)
        return found

    def _walk(self, value: Any, steps: tuple[str, ...], is_called: bool) -> None:
        """Follows `steps` from a real object."""
        if not steps:
            if not (is_called and isinstance(value, nn.Module)):
                self._reach(value)
        elif isinstance(value, nn.Module):
            self._walk_module(value, steps, is_called)
        elif value is _UNKNOWN:
            self._walk_unknown(steps, is_called)
        else:
            self._walk_member(value, steps, is_called)

    def _walk_module(self, module: nn.Module, steps: tuple[str, ...], is_called: bool) -> None:
        step, rest, layer = steps[0], steps[1:], self.layers.get(module)
        children = module._modules
        if re.fullmatch(r"-?\d+", step) and -len(children) <= int(step) < len(children):
            step = step if step in children else list(children)[int(step)]
        if step in children:
            self._walk(children[step], rest, is_called)
        elif step in _LOOKS_UP and rest:
            self._walk(module, rest, is_called)
        elif step in _LISTS_WEIGHTS:
            self._list_weights(module)
        elif layer and step in (*layer.weights, *_LOOKS_UP):
            if _HARMLESS.isdisjoint(rest[:1]):
                what = "weight's dtype" if rest[:1] == ("dtype",) else "weight directly"
                self.leave([module], f"{self._function.name} reads its {what}")
        elif layer and step not in layer.kept and hasattr(module, step):
            self.leave([module], f"{self._function.name} uses its attribute {step}")
        elif step in _SEARCHES:
            self._function.searched.add(module)
        elif step in _LISTS_CHILDREN:
            self._reach(list(module.children()))
        elif step not in module._parameters and step not in module._buffers:
            if isinstance(module, _CONTAINERS) and step not in ("forward", "__call__"):
                self._reach(module)
            if not layer or step not in layer.kept:
                self._walk_member(module, steps, is_called)

    def _walk_member(self, owner: Any, steps: tuple[str, ...], is_called: bool) -> None:
        step, rest = steps[0], steps[1:]
        own = getattr(owner, "__dict__", {}) if not isinstance(owner, type) else {}
        member = own[step] if step in own else inspect.getattr_static(owner, step, _UNKNOWN)
        if isinstance(owner, type) and step == "apply":  # an autograd function runs its `forward`
            self._reach(owner)
        elif member is _UNKNOWN or isinstance(owner, (list, tuple, dict)):
            self._reach(owner)
            self._walk_unknown(rest if isinstance(owner, nn.Module) else steps, is_called)
        elif step in own or not hasattr(type(member), "__get__"):
            self._walk(member, rest, is_called)
        else:
            is_bound = not isinstance(owner, type) and not isinstance(member, staticmethod)
            self._reach(member, owner if is_bound else _UNKNOWN)
            self._walk_unknown(rest, is_called)

    def _walk_unknown(self, steps: tuple[str, ...], is_called: bool) -> None:
        """Follows `steps` from a value that only a run would show."""
        for index, step in enumerate(steps):
            if step in self._parents:
                for parent in self._parents[step]:
                    self._walk(parent, steps[index:], is_called)
                return
            if step in self.weights and _HARMLESS.isdisjoint(steps[index + 1 : index + 2]):
                self._function.blind = f"{self._function.name} may read its weight directly"
            elif step in _SEARCHES:
                self._function.searched.add(self.module)
            elif step in _LISTS_WEIGHTS and "dtype" in self._function.words:
                self._list_weights(self.module)

    def _list_weights(self, module: nn.Module) -> None:
        words = self._function.words
        if "dtype" in words and "state_dict" not in words:
            self.leave_first(module, f"{self._function.name} reads its weight's dtype")
        elif _HARMLESS.isdisjoint(words) and (self._in_forward or module in self.layers):
            self.leave(module.modules(), f"{self._function.name} lists its weight")

    def _reach(self, value: Any, owner: Any = _UNKNOWN) -> None:
        """Takes it that `value` may be called, or go anywhere. `owner` is a method's `self`."""
        key = id(value), id(owner)
        if isinstance(value, nn.Module):
            if value in self.layers:
                self.passed.add(value)
            elif isinstance(value, _CONTAINERS):
                self._reach(list(value.children()))
        elif isinstance(value, type) and issubclass(value, nn.Linear):
            self._function.blind = f"{self._function.name} may test its class"
        elif key not in self._seen and not isinstance(value, (str, int, float, ModuleType)):
            self._seen[key] = value, owner  # holding them keeps their ids from being reused
            for inner, its_owner in _held_by(value, owner):
                self._reach(inner, its_owner)
            if isinstance(value, FunctionType) and not _is_library(value):
                self._read_function(value, owner)

    def _read_function(self, function: FunctionType, owner: Any) -> None:
        code, outer = function.__code__, self._function
        words = {word for chain in chains(code) for word in (chain.root or "", *chain.steps)}
        own = self._function = _Function(function.__qualname__.rpartition("<locals>.")[2], words)
        variables = dict.fromkeys((*code.co_varnames, *code.co_cellvars), _UNKNOWN)
        variables |= _closure(function) | dict.fromkeys(code.co_varnames[:1], owner)
        for chain in chains(code):
            name = chain.root or ""
            root = variables.get(name, function.__globals__.get(name, _UNKNOWN))
            self._walk(root, chain.steps, chain.is_called)
        if "super" in words and owner is not _UNKNOWN:
            for base in type(owner).__mro__[1:]:
                for name in vars(base).keys() & code.co_names:
                    self._reach(vars(base)[name], owner)
        for searched in own.searched if self._in_forward and own.blind else ():
            self.leave(searched.modules(), own.blind)
        self._function, self.blind = outer, self.blind or own.blind


def _is_library(function: FunctionType) -> bool:
    """`__module__` may have been copied from a function that it wraps."""
    return bool(_LIBRARY.match(str(function.__globals__.get("__name__"))))


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            values[name] = cell.cell_contents
    return values


def _held_by(value: Any, owner: Any) -> list[tuple[Any, Any]]:
    """The code and the layers that come with `value`, each with its `self` if that is known."""
    if isinstance(value, MethodType):
        return [(value.__func__, value.__self__)]
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [(item, _UNKNOWN) for item in items if callable(item)]
    if isinstance(value, partial):
        return [(item, _UNKNOWN) for item in (value.func, value.args, value.keywords)]
    if isinstance(value, (property, cached_property)):
        return [(value.fget if isinstance(value, property) else value.func, owner)]
    if isinstance(value, FunctionType):
        held = [vars(value).get("__wrapped__"), *_closure(value).values()]
        functions = [(item, owner) for item in held if isinstance(item, FunctionType)]
        return [*functions, (value.__defaults__, _UNKNOWN), (value.__kwdefaults__, _UNKNOWN)]
    kind = value if isinstance(value, type) else type(value)
    if _LIBRARY.match(kind.__module__) or issubclass(kind, nn.Module):
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        wrapped = value.__func__ if isinstance(value, (staticmethod, classmethod)) else wrapped
        return [(wrapped, owner)] if callable(wrapped) else []
    methods = [item for item in vars(kind).values() if hasattr(type(item), "__get__")]
    return [(method, _UNKNOWN if kind is value else value) for method in methods]
