"""The `DG_AOT_*` environment variables. An empty one counts as unset."""

from __future__ import annotations

import os
from pathlib import Path

from dg_aot.errors import InputValueError

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")

# The dict behind `os.environ`, whose own look-up of a missing name raises and takes 1 µs.
_RAW = getattr(os.environ, "_data", None) if os.name == "posix" else None


def choice(variable: str, choices: tuple[str, ...]) -> str:
    """The variable's value among `choices`, of which the first is the default."""
    text = os.environ.get(variable, "")
    value = text.strip().lower() or choices[0]
    if value not in choices:
        raise InputValueError(f"{variable} is {text!r}; set it to one of {', '.join(choices)}")
    return value


def flag(variable: str) -> bool:
    """Whether the variable is on. Every GEMM call reads one, so the unset case is fast."""
    if _RAW is not None and variable.encode() not in _RAW:
        return False
    return choice(variable, _OFF + _ON) in _ON


def path(variable: str) -> Path | None:
    text = os.environ.get(variable, "")
    return Path(os.path.expanduser(text)) if text else None


def on_miss() -> str:
    return choice("DG_AOT_ON_MISS", ("tune", "generic", "error"))


def asks_for_tuning() -> bool:
    """Whether tuning is set, and not just the default."""
    return on_miss() == "tune" and bool(os.environ.get("DG_AOT_ON_MISS", "").strip())


def compiler() -> str:
    return choice("DG_AOT_COMPILER", ("nvrtc", "nvcc"))


def batch_invariant() -> bool:
    return flag("DG_AOT_BATCH_INVARIANT")


def check_routing() -> bool:
    return flag("DG_AOT_CHECK")


def plugin() -> bool:
    return flag("DG_AOT_PLUGIN")


def activations() -> str:
    """Whether a server's layers get the tokens that their checkpoint declares, or FP8 ones."""
    return choice("DG_AOT_ACTIVATIONS", ("declared", "fp8"))


def shape_tables() -> list[Path]:
    """The paths in `DG_AOT_SHAPES`, which are separated as in PATH."""
    parts = os.environ.get("DG_AOT_SHAPES", "").split(os.pathsep)
    return [Path(os.path.expanduser(part)) for part in parts if part]
