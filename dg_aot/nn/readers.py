"""Finds the layers that a model's code does more with than call, by reading its bytecode."""

from __future__ import annotations

import inspect
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from dg_aot.nn.bytecode import (
    UNKNOWN,
    Arguments,
    Frame,
    Interpreter,
    Nested,
    Values,
    instructions,
    union,
)

# What is the same for an FP8 weight as for the float one.
_HARMLESS = {"device", "shape", "size", "ndim", "dim", "numel", "nelement", "requires_grad"}
_HARMLESS |= {"is_cuda", "is_cpu", "is_meta", "is_floating_point", "layout", "requires_grad_"}
_SETS_UP = re.compile(r"(^|_)(init|initiali[sz]e|reset|tie|resize)(_|$)")
_FRAMEWORK = re.compile(r"torch\.nn\.modules\.(module|container)$|transformers\.(?!models\.)")
_LISTS_WEIGHTS = ("parameters", "named_parameters", "state_dict", "get_parameter")
_LISTS_MODULES = ("modules", "named_modules", "get_submodule", "apply")
_LISTS_ITEMS = ("children", "named_children", "values", "items", "get", "pop", "copy")
_ADDS_ITEMS = ("append", "extend", "insert", "add", "update", "setdefault")
_ITERATES = (list, tuple, set, dict, iter, next, reversed, sorted, zip, enumerate, map, filter)
_MAX_DEPTH = 24
_MAX_ITEMS = 4096


@dataclass(frozen=True)
class Candidate:
    """A layer that may be replaced: its weights, and the attributes that would stay."""

    weights: Collection[str]
    kept: Collection[str]


@dataclass(frozen=True)
class _Weight:
    layer: nn.Module
    gives_dtype: bool = True
    """Of a module's parameters, only the first is taken for its dtype."""


@dataclass(frozen=True)
class _Object:
    """Any other object, by its identity."""

    identity: int
    value: Any = field(compare=False)


@dataclass(frozen=True)
class _Bound:
    function: Any
    owner: Any


@dataclass(frozen=True)
class _Super:
    owner: Any


@dataclass(frozen=True)
class _Builtin:
    """A method of torch's modules or of Python's containers."""

    name: str
    key: frozenset[Any]
    owners: Values = field(compare=False)


def find(model: nn.Module, layers: Mapping[nn.Module, Candidate]) -> dict[nn.Module, str]:
    """Each of `layers` that the model's code would miss, with the reason."""
    reader = _Reader(layers)
    entries: dict[type, list[str]] = {}
    for module in model.modules():
        if module in layers:
            continue
        if type(module) not in entries:
            entries[type(module)] = _entry_points(type(module))
        for name in entries[type(module)]:
            reader.enter(module, name)
    return reader.reasons


def warn_of_raw_read(caller: FrameType, name: str, scale_name: str) -> None:
    """Warns if `caller`, which `find` did not see, is taking an FP8 weight for the real one."""
    steps = instructions(caller.f_code)
    here = [step for step in steps if step.offset >= caller.f_lasti and step.opname != "CACHE"]
    here = [step for step in here if step.opname != "EXTENDED_ARG"][:2]
    if len(here) < 2 or (here[0].opname, here[0].argval) != ("LOAD_ATTR", name):
        return
    if here[1].opname in ("LOAD_ATTR", "LOAD_METHOD") and here[1].argval in {*_HARMLESS, "dtype"}:
        return
    warnings.warn(
        f"dg_aot.nn.convert made this layer's {name} FP8, so its values mean nothing without "
        f"{scale_name}; use dg_aot.dequantize((layer.{name}, layer.{scale_name})), or pass the "
        "layer's name in convert's `skip`",
        stacklevel=3,
    )


def _entry_points(kind: type) -> list[str]:
    """`forward`, `dtype`, and the class's own public methods that do not just set it up."""
    own = [base for base in kind.__mro__[:-1] if not _FRAMEWORK.match(base.__module__)]
    members = {name: member for base in own[::-1] for name, member in vars(base).items()}
    setting_up = {name for name in members if _SETS_UP.search(name)}
    pending = list(setting_up)
    while pending:
        if inspect.isfunction(member := members[pending.pop()]):
            code = getattr(inspect.unwrap(member), "__code__", member.__code__)
            called = {name for name in code.co_names if name in members} - setting_up
            setting_up |= called
            pending += called
    public = [name for name in members if name == "__call__" or not name.startswith("_")]
    return list(dict.fromkeys(["forward", "dtype", *(n for n in public if n not in setting_up)]))


def _real(value: Any) -> Any:
    return value.value if isinstance(value, _Object) else value


def _package(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


class _Reader(Interpreter):
    def __init__(self, layers: Mapping[nn.Module, Candidate]) -> None:
        self.layers = layers
        self.reasons: dict[nn.Module, str] = {}
        self._stored: defaultdict[tuple[Any, str], Values] = defaultdict(set)
        self._results: dict[Any, Values] = {}
        self._entry = ""
        self._active: list[Any] = []

    def enter(self, module: nn.Module, name: str) -> None:
        self._entry = f"{type(module).__name__}.{name}"
        frame, found = Frame(find.__code__, {}), self.attribute({module}, name)
        methods = {f for f in found if isinstance(f, _Bound | FunctionType | _Object)}
        self.compute_with(found | self.call(methods, Arguments(), frame))
        if name == "forward":
            hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
            self.compute_with(self.call(self.known(hooks), Arguments([{module}]), frame))

    def _leave(self, layer: nn.Module, what: str) -> None:
        self.reasons.setdefault(layer, f"{self._entry} {what}")

    def compute_with(self, values: Values) -> None:
        for value in values:
            if isinstance(value, _Weight):
                self._leave(value.layer, "reads its weight directly")

    def known(self, value: object, depth: int = 3) -> Values:
        if isinstance(value, list | tuple | set | frozenset | dict):
            if not depth or len(value) > _MAX_ITEMS:
                return {UNKNOWN}
            items = [*value, *value.values()] if isinstance(value, dict) else value
            return union(self.known(item, depth - 1) for item in items)
        if isinstance(value, MethodType):
            return {_Bound(value.__func__, owner) for owner in self.known(value.__self__, 0)}
        plain = nn.Module | FunctionType | BuiltinFunctionType | ModuleType | type | str | int
        if isinstance(value, plain):
            return {value}
        return {
            _Object(id(value), value)
            if hasattr(type(value), "__weakref__") or isinstance(value, partial)
            else UNKNOWN
        }

    def item(self, containers: Values, keys: Values) -> Values:
        """A container stays among its items, since it may stand for a list that holds it."""
        found = set(containers)
        for container in containers:
            if isinstance(container, nn.Module) and hasattr(type(container), "__getitem__"):
                children = container._modules
                names = list(children)
                for key in keys or {UNKNOWN}:
                    if isinstance(key, int) and -len(names) <= key < len(names):
                        found.add(children[names[key]])
                    elif isinstance(key, str) and key in children:
                        found.add(children[key])
                    else:
                        found.update(children.values())
                        break
        return found - {None}

    def attribute(self, owners: Values, name: str, stored: Values | None = None) -> Values:
        found: Values = set()
        if stored is not None:
            self.compute_with(stored)
        if name in (*_LISTS_WEIGHTS, *_LISTS_MODULES, *_LISTS_ITEMS, *_ADDS_ITEMS):
            found.add(_Builtin(name, frozenset(owners), owners))
        for owner in owners:
            if isinstance(owner, _Weight):
                if name in ("data", "detach", *_LISTS_ITEMS, *_ADDS_ITEMS):
                    found.add(owner)
                elif name == "dtype" and owner.gives_dtype:
                    self._leave(owner.layer, "reads its weight's dtype directly")
                elif name not in _HARMLESS and name != "dtype":
                    self.compute_with({owner})
            elif isinstance(owner, _Super):
                kinds = type(_real(owner.owner)).__mro__[1:]
                for member in (vars(kind)[name] for kind in kinds if name in vars(kind)):
                    found |= self._member(owner.owner, member)
            elif isinstance(owner, nn.Module | ModuleType | type | _Object):
                self._stored[owner, name] |= stored or set()
                found |= self._attribute_of(owner, name) | self._stored[owner, name]
            else:
                found.add(UNKNOWN)
        if stored is not None:
            self.compute_with(found)
        return found

    def _attribute_of(self, owner: Any, name: str) -> Values:
        real = _real(owner)
        if isinstance(real, nn.Module):
            if layer := self.layers.get(real):
                if name in layer.weights or name in ("_parameters", "__dict__"):
                    return {_Weight(real)}
                if name not in layer.kept and name in dir(real):
                    self._leave(real, f"uses its attribute {name}")
                return set() if name in layer.kept or name in dir(real) else {UNKNOWN}
            if name in real._modules:
                return self.known(real._modules[name])
        if name in getattr(real, "__dict__", ()) and not isinstance(real, type):
            # A name or an index that an instance holds may be another at the next call.
            values = self.known(vars(real)[name])
            return values | {UNKNOWN} if any(isinstance(v, str | int) for v in values) else values
        member = inspect.getattr_static(real, name, UNKNOWN)
        if isinstance(real, type) and isinstance(member, FunctionType):
            return {member}
        return self._member(owner, member)

    def _member(self, owner: Any, member: Any) -> Values:
        """What a class's member is, seen through an instance."""
        if isinstance(member, property | cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            return self._follow(getter, Arguments([{owner}]))
        if isinstance(member, staticmethod):
            return self.known(member.__func__)
        if isinstance(member, classmethod):
            kind = owner if isinstance(owner, type) else type(_real(owner))
            return {_Bound(member.__func__, kind)}
        if isinstance(member, FunctionType) or hasattr(type(member), "__get__"):
            return {
                _Bound(inspect.getattr_static(member, "__wrapped__", None) or member, owner)
                if not isinstance(member, FunctionType)
                else _Bound(member, owner)
            }
        return self.known(member)

    def call(self, functions: Values, arguments: Arguments, frame: Frame) -> Values:
        return union(self._call_one(function, arguments, frame) for function in list(functions))

    def _call_one(self, function: Any, arguments: Arguments, frame: Frame) -> Values:
        real = _real(function)
        if isinstance(function, _Weight):
            return {function}
        if isinstance(function, _Builtin):
            return self._call_method(function, arguments, frame)
        if isinstance(function, _Bound):
            if function.function.__name__ == "apply" and isinstance(function.owner, type):
                forward = self.attribute({function.owner}, "forward")  # an autograd function
                return self.call(forward, Arguments(spread=union(arguments.each())), frame)
            return self._follow(function.function, arguments.after({function.owner}))
        if isinstance(function, FunctionType | Nested):
            return self._follow(function, arguments)
        if isinstance(real, partial):
            named = {name: self.known(value) for name, value in real.keywords.items()}
            given = Arguments(arguments.positional, named | arguments.named, arguments.spread)
            return self.call(self.known(real.func), given.after(*map(self.known, real.args)), frame)
        if isinstance(function, nn.Module) and function not in self.layers:
            if any(isinstance(v, nn.Module | _Weight | Nested) for v in union(arguments.each())):
                self.compute_with(
                    self.call(self.attribute({function}, "forward"), arguments, frame)
                )
            return {UNKNOWN}
        if isinstance(function, _Object):
            wrapped = self.known(inspect.getattr_static(real, "__wrapped__", UNKNOWN)) - {UNKNOWN}
            method = {v for v in self.attribute({function}, "__call__") if isinstance(v, _Bound)}
            return self.call(wrapped or method or {UNKNOWN}, arguments, frame)
        return self._call_builtin(function, arguments, frame)

    def _call_method(self, method: _Builtin, arguments: Arguments, frame: Frame) -> Values:
        name, given = method.name, union(arguments.each())
        if name in _ADDS_ITEMS:
            self.compute_with(given)
            method.owners.update(self.item(given, {UNKNOWN}))
            return set()
        modules = [owner for owner in method.key if isinstance(owner, nn.Module)]
        if name.endswith("children"):
            return {UNKNOWN, *(child for module in modules for child in module.children())}
        if name in _LISTS_ITEMS:
            return self.item(set(method.key), {UNKNOWN}) | {UNKNOWN}
        inner = {layer for module in modules for layer in module.modules()}
        if name.startswith("get_") and all(isinstance(path, str) for path in given):
            inner = set()
            for module, path in ((module, path) for module in modules for path in given):
                with suppress(AttributeError):
                    stem = path.rpartition(".")[0] if name == "get_parameter" else path
                    inner.add(module.get_submodule(stem))
        if name == "apply":
            return self.call(given, Arguments([inner]), frame)
        if name in _LISTS_MODULES:
            return inner | {UNKNOWN}
        floats = ((p for p in module.parameters() if p.is_floating_point()) for module in modules)
        first = {id(next(parameters, None)) for parameters in floats}
        return {UNKNOWN} | {
            _Weight(
                layer, "parameters" not in name or bool(first & set(map(id, layer.parameters())))
            )
            for layer in inner
            if layer in self.layers
        }

    def _call_builtin(self, function: Any, arguments: Arguments, frame: Frame) -> Values:
        given = union(arguments.each())
        first, second, *others = [*arguments.positional, set(), set()]
        if function is super:
            owners = frame.variables[frame.code.co_varnames[0]] if frame.code.co_argcount else ()
            return {_Super(owner) for owner in owners if not isinstance(owner, _Super)}
        if function in (getattr, hasattr):
            names = {name for name in second if isinstance(name, str)}
            if names != second:
                for owner in (owner for owner in first if isinstance(owner, nn.Module)):
                    layer = self.layers.get(owner)
                    names |= set(layer.weights if layer else owner._modules)
            found = union(self.attribute(first, name) for name in names) | union(others)
            return found if function is getattr else {UNKNOWN}
        if function in (isinstance, type):
            kinds = tuple(k for k in second if isinstance(k, type) and not issubclass(nn.Module, k))
            for layer in first & self.layers.keys():
                if function is type or any(kind in type(layer).__mro__ for kind in kinds):
                    self._leave(layer, "tests its class")
        elif (
            function in (*_ITERATES, partial) or getattr(function, "__module__", "") == "itertools"
        ):
            items = self.item(given, {UNKNOWN}) | {UNKNOWN}
            callbacks = {v for v in given if isinstance(v, Nested | FunctionType | _Bound)}
            if function in (map, filter, sorted, partial):
                items |= self.call(callbacks, Arguments(spread=items - callbacks), frame)
            return items
        elif function not in (len, id, callable):
            self.compute_with(given)
            if function is UNKNOWN or isinstance(function, type):
                self._hand_over(arguments)
        return {UNKNOWN}

    def _hand_over(self, arguments: Arguments) -> None:
        for values in arguments.each():
            if UNKNOWN not in values:
                for layer in values & self.layers.keys():
                    self._leave(layer, "hands it to code that cannot be followed")

    def _follow(self, function: Any, arguments: Arguments) -> Values:
        if isinstance(function, Nested):
            key: Any = function.code
        elif not isinstance(function, FunctionType):
            self.compute_with(union(arguments.each()))
            return {UNKNOWN}
        else:
            named = tuple(arguments.named)
            key = (function, named, *map(frozenset, arguments.each()))
            if key in self._results:
                return self._results[key]
        if key in self._active:
            return {UNKNOWN}
        if len(self._active) > _MAX_DEPTH:
            self.compute_with(union(arguments.each()))
            self._hand_over(arguments)
            return {UNKNOWN}
        self._active.append(key)
        if isinstance(function, Nested):
            results = self._run_nested(function, arguments)
        else:
            results = self._results[key] = self._run_function(function, arguments)
        self._active.pop()
        return results

    def _run_nested(self, function: Nested, arguments: Arguments) -> Values:
        outer = function.outer
        frame = Frame(function.code, outer.globals)
        frame.variables.update({name: outer.variables[name] for name in function.code.co_freevars})
        frame.bind(arguments, {name: v | {UNKNOWN} for name, v in outer.variables.items()})
        return self.run(frame)

    def _run_function(self, function: FunctionType, arguments: Arguments) -> Values:
        frame, code = Frame(function.__code__, function.__globals__), function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                frame.variables[name] = self.known(cell.cell_contents)
        defaults = dict(
            zip(
                code.co_varnames[: code.co_argcount][::-1],
                (function.__defaults__ or ())[::-1],
                strict=False,
            )
        )
        defaults |= function.__kwdefaults__ or {}
        frame.bind(arguments, {n: self.known(v) | {UNKNOWN} for n, v in defaults.items()})
        module = str(function.__globals__.get("__name__"))
        is_library = _package(function) in (*sys.stdlib_module_names, "torch") or module.startswith(
            "transformers.utils."
        )
        is_torch_layer = module.startswith("torch.nn.modules.") and not _FRAMEWORK.match(module)
        wrapped = getattr(function, "__wrapped__", None)
        results = set() if wrapped is None else self.call(self.known(wrapped), arguments, frame)
        if is_library and not is_torch_layer:
            if wrapped is None and not _FRAMEWORK.match(module):
                given = union(arguments.each())
                self.compute_with(given)
                callbacks = {v for v in given if isinstance(v, Nested | FunctionType | _Bound)}
                self.compute_with(self.call(callbacks, Arguments(spread=given - callbacks), frame))
                return {UNKNOWN} | {v for v in given if isinstance(v, nn.Module)}
            return results or {UNKNOWN}
        if not any(map(self._matters, union(frame.variables.values()))):
            return results | {UNKNOWN}
        return results | self.run(frame)

    def _matters(self, value: Any) -> bool:
        """Whether a function that is given `value` can reach a layer through it."""
        if isinstance(value, _Object):
            held = self.known(getattr(value.value, "__dict__", None))
            return any(isinstance(item, nn.Module) for item in held)
        return isinstance(value, nn.Module | _Weight | Nested | _Bound)
