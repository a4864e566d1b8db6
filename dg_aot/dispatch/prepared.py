"""From the form of a call's operands to the prepared call: one that has passed its checks."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from torch import Tensor

from dg_aot import settings
from dg_aot.kernel import sm_limit
from dg_aot.recent import calls


class Call(Protocol):
    lasting: bool
    """Whether later calls may reuse it, which is known once it has run."""

    def run(self, *operands: Any, **_: Any) -> Any: ...


def form_of(value: Any) -> object:
    """All that the checks read of a tensor, a pair of them or None, but for addresses."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return form_of(value[0]), form_of(value[1])
    return type(value)


def prepared_call(kind: Callable[..., Call], options: tuple[Hashable, ...], *operands: Any) -> Any:
    """`kind(*options, *operands).run(*operands)`, where the first step is mostly looked up."""
    try:
        key = kind, options, settings.batch_invariant(), sm_limit.limit, *map(form_of, operands)
    except RuntimeError:  # such as a sparse tensor's, which the checks then name
        key = None
    if call := calls.get(key):
        return call.run(*operands)
    call = kind(*options, *operands)
    result = call.run(*operands)
    if key is not None and call.lasting:
        calls.remember(key, call)
    return result
