"""Lets vLLM's compiler run on a torch that is older than the one it pins. Import this first."""

import inspect

from torch.fx.passes import split_module as splitting

_split = splitting.split_module
if "tuple_return" not in inspect.signature(_split).parameters:  # up to torch 2.11
    splitting.split_module = lambda *given, tuple_return=False, **named: _split(*given, **named)
