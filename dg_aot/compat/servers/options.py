"""The plug-ins name the options that they handle, and any other keeps a layer or a call from us.

An option that is not named passes only while it is None or False, and that is its default too. So
one that a new release adds changes no result in silence.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
from torch.nn.modules import module as modules

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def is_set(value: object) -> bool:
    return value is not None and value is not False


def has_hooks(*layers: torch.nn.Module) -> bool:
    """Whether other code sees, and may change, what one of these modules takes or returns."""
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return True
    return any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)


def _first_unhandled(values: Mapping[str, object], handled: Set[str]) -> str | None:
    for name, value in values.items():
        if name not in handled and is_set(value):
            return name
    return None


def unhandled_field(holder: Any, handled: Set[str]) -> str | None:
    """The name of a field of this dataclass that is in use. Attributes set later count too."""
    for name, field in holder.__dataclass_fields__.items():
        if name not in handled:
            has_default = field.default is not dataclasses.MISSING
            if is_set(getattr(holder, name, None)) or (has_default and is_set(field.default)):
                return str(name)
    if torch.compiler.is_compiling():  # torch 2.11 cannot trace `__dict__`; loading has checked it
        return None
    return _first_unhandled(getattr(holder, "__dict__", {}), handled)


def unhandled_attribute(holder: Any, handled: Set[str]) -> str | None:
    """The same for any other object. A module's parameters, buffers and children count too."""
    own = dict(vars(holder))
    for kind in "_parameters", "_buffers", "_modules":
        own |= own.get(kind, {})
    return _first_unhandled(own, {*handled, *_OF_EVERY_MODULE})


def parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """Each one's default, or `inspect.Parameter.empty`. `*args` and `**kwargs` are left out."""
    return {
        name: each.default
        for name, each in inspect.signature(function).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


class Call:
    """Reads the calls of a server's function for ours, whose parameters are what it handles."""

    def __init__(self, theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
        defaults = parameters(theirs)
        self._names, self._handled = tuple(defaults), frozenset(parameters(ours))
        self.always_unhandled = _first_unhandled(defaults, self._handled)
        """A parameter of theirs that we lack, and that is required or on by default."""

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._names, args, strict=False), **kwargs)
        if len(args) > len(self._names):
            given["*args"] = args[len(self._names) :]
        return given

    def unhandled(self, given: dict[str, Any]) -> str | None:
        return self.always_unhandled or _first_unhandled(given, self._handled)

    def handled(self, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name in self._handled}
