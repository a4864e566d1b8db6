"""Follows objects through a function's bytecode, without running it.

Every branch counts, and order does not: a variable stands for all that is ever stored in it, and a
list, tuple or dict for all that it holds. A subclass says what attributes, items and calls give.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import re
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

Values = set[Any]
"""What an expression may be. A variable's set is shared, so that adding to a list reaches it."""

UNKNOWN = object()

_NULL: Values = set()  # the slot that CPython keeps beside a function that is about to be called
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_IDLE = ("PRECALL", "EXTENDED_ARG", "NOP", "RESUME", "NOT_TAKEN", "COPY_FREE_VARS", "MAKE_CELL")
_PUSH_NOTHING = ("POP_", "STORE_", "DELETE_", "JUMP", "END_", "RAISE_", "RERAISE", "RETURN_")
_LAST_IN_BLOCK = re.compile("RETURN_(VALUE|CONST)|RAISE_|RERAISE|JUMP_(FORWARD|BACKWARD|ABSOLUTE)")
_GATHERS = re.compile("BUILD_(TUPLE|LIST|SET|MAP|CONST_KEY_MAP)|LIST_TO_TUPLE|CALL_INTRINSIC_1")
_ADDS = re.compile("(LIST|SET|MAP|DICT)_(APPEND|EXTEND|ADD|UPDATE|MERGE)")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}


@dataclass
class Arguments:
    positional: list[Values] = field(default_factory=list)
    named: dict[str, Values] = field(default_factory=dict)
    spread: Values = field(default_factory=set)
    """Those passed with `*` or `**`, which any parameter may receive."""

    def each(self) -> list[Values]:
        return [*self.positional, *self.named.values(), self.spread]

    def after(self, *first: Values) -> Arguments:
        return Arguments([*first, *self.positional], self.named, self.spread)


@dataclass(eq=False)
class Frame:
    code: CodeType
    globals: dict[str, Any]
    variables: defaultdict[str, Values] = field(default_factory=lambda: defaultdict(set))
    results: Values = field(default_factory=set)

    def bind(self, arguments: Arguments, defaults: dict[str, Values]) -> None:
        code = self.code
        stars = sum(bool(code.co_flags & f) for f in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
        count = code.co_argcount + code.co_kwonlyargcount
        given = dict(zip(code.co_varnames[: code.co_argcount], arguments.positional, strict=False))
        given |= arguments.named
        for name in code.co_varnames[:count]:
            otherwise = arguments.spread | defaults.get(name, {UNKNOWN})
            self.variables[name] |= given.pop(name, otherwise)
        rest = union([*arguments.positional[code.co_argcount :], *given.values(), arguments.spread])
        for name in code.co_varnames[count : count + stars]:
            self.variables[name] |= rest


@dataclass(frozen=True)
class Nested:
    """A lambda, comprehension or inner function."""

    code: CodeType
    outer: Frame


def union(many: Iterable[Values]) -> Values:
    return set().union(*many)


@lru_cache(maxsize=1024)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


class Interpreter(ABC):
    @abstractmethod
    def known(self, value: object) -> Values:
        """What stands for a real object."""

    @abstractmethod
    def attribute(self, owners: Values, name: str, stored: Values | None = None) -> Values: ...

    @abstractmethod
    def item(self, containers: Values, keys: Values) -> Values: ...

    @abstractmethod
    def call(self, functions: Values, arguments: Arguments, frame: Frame) -> Values: ...

    @abstractmethod
    def compute_with(self, values: Values) -> None:
        """The values go into arithmetic, or somewhere else where they cannot be followed."""

    def run(self, frame: Frame) -> Values:
        """What the function may return or yield."""
        size = -1
        while size < (size := sum(map(len, frame.variables.values()))):
            self._pass(frame)
        return frame.results

    def _pass(self, frame: Frame) -> None:
        stack: list[Values] = []
        arriving: dict[int, list[Values]] = {}
        keywords: tuple[str, ...] = ()
        constant: Any = None
        for step in instructions(frame.code):
            name = step.opname
            if step.offset in arriving:
                stack = _merged(stack, arriving.pop(step.offset))
            if step.opcode in _JUMPS:
                size = max(0, len(stack) + dis.stack_effect(step.opcode, step.arg, jump=True))
                taken = [*stack, {UNKNOWN}, *[_NULL] * size][:size]
                arriving[step.argval] = _merged(arriving.get(step.argval, []), taken)
            if name == "KW_NAMES":
                keywords = frame.code.co_consts[step.arg or 0]
            elif name.startswith("CALL") and "INTRINSIC" not in name:
                self._call(frame, step, stack, constant if name.endswith("_KW") else keywords)
                keywords = ()
            elif name not in _IDLE:
                constant = step.argval
                self._step(frame, step, stack)
            if _LAST_IN_BLOCK.match(name):
                stack = []

    def _call(
        self, frame: Frame, step: dis.Instruction, stack: list[Values], keywords: tuple[str, ...]
    ) -> None:
        count = (step.arg or 0) + 2 if step.opname == "CALL" else 1 - _effect(step)
        functions, *given = [slot for slot in _pop(stack, count) if slot is not _NULL] or [set()]
        if step.opname.endswith("_EX"):
            arguments = Arguments(spread=union(given))
        else:
            given = given[:-1] if step.opname.endswith("_KW") else given
            split = len(given) - len(keywords)
            arguments = Arguments(given[:split], dict(zip(keywords, given[split:], strict=False)))
        stack.append(self.call(functions, arguments, frame))

    def _step(self, frame: Frame, step: dis.Instruction, stack: list[Values]) -> None:
        name, value, effect = step.opname, step.argval, _effect(step)
        if re.match("(LOAD|STORE)_(FAST|DEREF|CLOSURE)", name):
            variables = value if isinstance(value, tuple) else (value,)
            for action, variable in zip(re.findall("LOAD|STORE", name), variables, strict=True):
                if action == "LOAD":
                    stack.append(frame.variables[variable])
                else:
                    frame.variables[variable] |= _pop(stack, 1)[0]
        elif name in ("COPY", "DUP_TOP", "DUP_TOP_TWO", "FOR_ITER"):
            slots = _pop(stack, value if name == "COPY" else effect)
            stack += slots + slots[:effect]
        elif name == "SWAP":
            first, *middle, last = _pop(stack, value)
            stack += [last, *middle, first]
        elif name.startswith("ROT_"):
            *others, last = _pop(stack, _ROTATIONS.get(name, value))
            stack += [last, *others]
        elif name.startswith("UNPACK_"):
            stack += [self.item(_pop(stack, 1)[0], {UNKNOWN})] * (1 + effect)
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif _ADDS.match(name):
            added = union(_pop(stack, -effect))
            target, *above = _pop(stack, value)
            stack += [target | self.item(added, {UNKNOWN}), *above]
            target |= added if target is not _NULL else set()
        elif name.startswith(_PUSH_NOTHING):
            slots = _pop(stack, -effect)
            if name == "RETURN_VALUE":
                frame.results |= slots[0]
            elif name == "STORE_ATTR":
                self.attribute(slots[1], value, slots[0])
            elif name == "STORE_SUBSCR":
                self.compute_with(slots[0] | slots[1])
                slots[1] |= slots[0]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self.attribute(_pop(stack, 1)[0], value), *[_NULL] * effect]
        elif name == "LOAD_SUPER_ATTR":
            parent = self.call(_pop(stack, 3)[0], Arguments(), frame)
            stack += [self.attribute(parent, value), *[_NULL] * (effect + 2)]
        elif name == "IMPORT_FROM":
            stack.append(self.attribute(stack[-1], value))
        elif effect > 0 and not name.startswith("BUILD_"):
            stack += [self._load(frame, name, value), *[_NULL] * (effect - 1)]
        else:
            stack.append(self._operate(frame, step, _pop(stack, 1 - effect)))

    def _load(self, frame: Frame, name: str, value: Any) -> Values:
        if name == "LOAD_GLOBAL":
            return self.known(frame.globals.get(value, getattr(builtins, value, UNKNOWN)))
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return {Nested(value, frame)} if isinstance(value, CodeType) else self.known(value)
        return {UNKNOWN}

    def _operate(self, frame: Frame, step: dis.Instruction, operands: list[Values]) -> Values:
        name = step.opname
        symbol = step.argrepr if name == "BINARY_OP" else ""
        if name == "BINARY_SUBSCR" or symbol == "[]":
            return self.item(*operands)
        if name in ("GET_ITER", "BINARY_SLICE"):
            return self.item(operands[0], {UNKNOWN})
        if name in ("YIELD_VALUE", "GET_YIELD_FROM_ITER"):
            frame.results |= self.item(operands[0], {UNKNOWN})
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            nested = {value for value in union(operands[-2:]) if isinstance(value, Nested)}
            self.call(nested, Arguments(), frame)  # whoever is handed it may call it
            return nested
        elif name == "IMPORT_NAME":
            return self.known(sys.modules.get(step.argval, UNKNOWN))
        elif _GATHERS.match(name):
            return union(operands)
        elif name != "IS_OP":
            self.compute_with(union(operands))
            if name.endswith("_ADD") or symbol.startswith("+"):  # lists may be joined
                return union(operands) | {UNKNOWN}
        return {UNKNOWN}


def _effect(step: dis.Instruction) -> int:
    return dis.stack_effect(step.opcode, step.arg, jump=False)


def _pop(stack: list[Values], count: int) -> list[Values]:
    """An exception's handler starts from an empty stack, so slots may be missing."""
    return [stack.pop() if stack else {UNKNOWN} for _ in range(count)][::-1]


def _merged(one: list[Values], other: list[Values]) -> list[Values]:
    """Two stacks as one, aligned at the top."""
    short, long = sorted((one, other), key=len)
    split = len(long) - len(short)
    return long[:split] + [a if a is b else a | b for a, b in zip(long[split:], short, strict=True)]
