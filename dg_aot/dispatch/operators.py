"""Tells when a call must go through its torch operator, so that whatever watches torch sees it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.compiler import is_compiling

from dg_aot.activity import warn_once


def _mode_probe() -> Callable[[], bool]:
    """torch has no public way to ask for its dispatch modes."""
    try:
        modes = torch._C._len_torch_dispatch_stack
        # Those that `make_fx(pre_dispatch=True)` enters are on no stack, and show only in a key.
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
    return is_compiling() or _has_dispatch_mode() or _is_jit_tracing()
