"""`torch.ops.dg_aot.*`, which traced programs call in place of the public functions.

Each operation defines its own in its op.py. Exported programs store their schemas. An operator
named `_out` writes into its argument. Operands are checked when the real operator runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from dg_aot.activity import warn_once

OPERANDS_SCHEMA = "Tensor a, Tensor? a_scale, Tensor b, Tensor b_scale"
GATE_SCHEMA = "str activation, float limit, bool pow2_scales"

_library = torch.library.Library("dg_aot", "DEF")
operators = torch.ops.dg_aot


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any] | None = None) -> None:
    """`fake` makes empty results for tracing. An operator that returns nothing needs none."""
    # Without the tag torch.compile may pass operands in strides of its own choosing.
    tags = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
    name = _library.define(schema, tags=tags)
    _library.impl(name, real, "CompositeExplicitAutograd")
    # As in eager calls, results do not require a gradient.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"dg_aot::{name}", fake or (lambda *_: None), lib=_library)


def _mode_probe() -> Callable[[], bool]:
    """A function that tells whether a dispatch mode is on. torch has no public way to ask."""
    try:
        modes = torch._C._len_torch_dispatch_stack
        # The modes of `make_fx(pre_dispatch=True)` are on no stack, and show only in a key.
        includes = torch._C._dispatch_tls_is_dispatch_key_included
        pre_dispatch = torch._C.DispatchKey.PreDispatch
    except AttributeError as error:
        warn_once(
            "tracing",
            f"with torch {torch.__version__} every call goes through torch's dispatcher, which "
            f"takes the host longer ({error}); upgrade dg_aot",
        )
        return lambda: True
    return lambda: modes() > 0 or includes(pre_dispatch)


_has_dispatch_mode = _mode_probe()
_is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_traced() -> bool:
    """Whether a call must go through its operator, so that whatever watches torch sees it."""
    return is_compiling() or _has_dispatch_mode() or _is_jit_tracing()
