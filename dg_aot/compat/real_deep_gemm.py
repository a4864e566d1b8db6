"""The real DeepGEMM, which serves what the stand-in lacks. It is imported at the first need."""

from __future__ import annotations

import importlib
import sys
import threading
from functools import cache
from types import ModuleType
from typing import Any

from dg_aot.activity import log

STAND_IN = "dg_aot.compat.deep_gemm"
SUBMODULES = ("", ".utils", ".utils.layout", ".utils.math", ".testing")

modules: list[ModuleType] = []
"""The package and then its `SUBMODULES`, once it is imported."""
_settings: dict[str, tuple[Any, Any]] = {}
_lock = threading.RLock()
_was_sought = False


def put_stand_in_ahead() -> None:
    for suffix in SUBMODULES:
        sys.modules[f"deep_gemm{suffix}"] = importlib.import_module(STAND_IN + suffix)


@cache
def put_stand_in_inside(names: tuple[str, ...]) -> None:
    """For a server whose modules hold the real one already. Only the names that it has change."""
    if not (real := package()):
        put_stand_in_ahead()
        return
    modules[0], ours = ModuleType(real.__name__), importlib.import_module(STAND_IN)
    vars(modules[0]).update(vars(real))
    vars(real).update({name: getattr(ours, name) for name in names if hasattr(real, name)})


def adopt(package: ModuleType) -> None:
    """Takes one that is imported already, as a server's own copy may be."""
    global _was_sought
    found = (sys.modules.get(package.__name__ + suffix) for suffix in SUBMODULES[1:])
    modules[:], _was_sought = [package, *filter(None, found)], True
    for name, (args, kwargs) in _settings.items():
        pass_setting(name, args, kwargs)


def package() -> ModuleType | None:
    global _was_sought
    with _lock:
        if not _was_sought:
            _was_sought = True
            _import()
    return modules[0] if modules else None


def is_loaded() -> bool:
    """Whether anything in this process has imported it."""
    present = sys.modules.get("deep_gemm")
    return bool(modules or (present and present.__name__ != STAND_IN and package()))


def _import() -> None:
    """Its own imports need its name, so the stand-in steps aside meanwhile."""
    names = (f"deep_gemm{suffix}" for suffix in SUBMODULES)
    ours = [name for name in names if getattr(sys.modules.get(name), "__name__", name) != name]
    aside = {name: sys.modules.pop(name) for name in ours}
    try:
        adopt(importlib.import_module("deep_gemm"))
    except Exception as error:  # without a CUDA toolkit it fails an assertion
        log.info("the real DeepGEMM cannot be imported: %r", error)
    finally:
        sys.modules.update(aside)


def attribute(name: str) -> Any:
    """None if it is not installed, or has no such name."""
    if name.startswith("__") or not package():
        return None
    return next((getattr(module, name) for module in modules if hasattr(module, name)), None)


def pass_setting(name: str, args: Any, kwargs: Any) -> None:
    """Now, or when it is imported."""
    _settings[name] = args, kwargs
    if modules and (setter := attribute(name)):
        setter(*args, *kwargs.values())
