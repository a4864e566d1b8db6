"""The dotted expressions in a function, such as `self.proj.weight`, read from its bytecode.

Bytecode is there where source is not: in a notebook, a generated `forward` or a frozen program.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from types import CodeType

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")


@dataclass(frozen=True)
class Chain:
    root: str | None
    """The variable that it starts from, or None after any other expression."""
    steps: tuple[str, ...]
    """Attributes and constant keys, so `getattr(a.b[0], "c")` has the steps b, 0 and c."""
    is_called: bool = False
    """False also for some calls with keywords or stars, which look like any other use."""
    ends_in_text: bool = False


@lru_cache(maxsize=4096)
def chains(code: CodeType) -> tuple[Chain, ...]:
    """Those of every branch, and of the lambdas, comprehensions and functions inside."""
    inner = [c for each in code.co_consts if isinstance(each, CodeType) for c in chains(each)]
    own = [
        replace(chain, steps=(*chain.steps, "__dict__"))  # any of its attributes may be meant
        if before in (Chain("getattr", ()), Chain("vars", ())) and not chain.ends_in_text
        else chain
        for before, chain in pairwise([Chain(None, ()), *_scan(code)])
    ]
    return tuple(dict.fromkeys([*own, *inner]))


@lru_cache(maxsize=4096)
def attributes_at(code: CodeType, offset: int) -> tuple[str | None, ...]:
    """The attributes that the instruction at `offset` and the next one load."""
    steps = [step for step in _instructions(code) if step.offset >= offset][:2]
    return tuple(step.argval if step.opname in _ATTRIBUTES else None for step in steps)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _scan(code: CodeType) -> Iterator[Chain]:
    root: str | None = None
    steps: tuple[str, ...] = ()
    is_called = has_key = False
    for step, following in pairwise(_instructions(code)):
        name, value = step.opname, step.argval
        is_constant = name in ("LOAD_CONST", "LOAD_SMALL_INT")
        is_text = is_constant and isinstance(value, str)
        # At the target of a jump, what is on the stack may come from another branch.
        if step.is_jump_target or (is_called and not is_text):
            yield Chain(root, steps, is_called)
            root, steps = None, ()
        is_called = False
        if has_key:
            has_key = False
        elif name in _ATTRIBUTES:
            steps += (value,)
            is_flagged = sys.version_info >= (3, 12) and bool((step.arg or 0) & 1)
            is_called = name == "LOAD_METHOD" or is_flagged
        elif is_constant and _is_subscript(following):
            steps += tuple(str(value).split("."))
            has_key = True
        else:
            steps += tuple(value.split(".")) if is_text else ()
            yield Chain(root, steps, ends_in_text=is_text)
            root, steps = None, ()
            if any(kind in name for kind in _VARIABLES):  # some load two variables at once
                *others, root = value if isinstance(value, tuple) else (value,)
                yield from (Chain(other, ()) for other in others)
    yield Chain(root, steps)


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
