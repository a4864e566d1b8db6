"""Tells when a call must go through its torch operator, so that whatever watches torch sees it."""

from __future__ import annotations

import torch
from torch.compiler import is_compiling

# torch has no public way to ask for its dispatch modes. Those that `make_fx(pre_dispatch=True)`
# enters are on no stack, and show only in the key that they switch on.
_dispatch_modes = torch._C._len_torch_dispatch_stack
_includes = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_is_jit_tracing = torch._C._is_tracing


def is_traced() -> bool:
    return is_compiling() or _dispatch_modes() > 0 or _includes(_PRE_DISPATCH) or _is_jit_tracing()
