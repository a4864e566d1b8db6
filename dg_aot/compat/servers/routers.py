"""A server's router as one call of `route`: the gate's product and the choice of experts."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dg_aot import settings
from dg_aot.errors import Error
from dg_aot.ops.route.op import route

MOST_TOKENS = 128
"""With more, the router is a small part of the layer, and the server's own is about as fast."""


class Router(NamedTuple):
    """The arguments of `route`. Make one for each call, since a reload may replace the tensors."""

    router_weight: Tensor
    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    bias: Tensor | None = None
    choice_bias: Tensor | None = None
    groups: int = 1
    top_groups: int | None = None
    scale: float = 1.0
    logits_dtype: torch.dtype | None = None

    def obstacle(self) -> str | None:
        if settings.batch_invariant():  # the server's takes over at many tokens
            return "routers in deterministic mode"
        try:
            self.choose(self.router_weight[:0])
        except Error as error:
            return f"a router whose {error}"
        return None

    def choose(self, x: Tensor, padding: Tensor | None = None, **shared: Any) -> Any:
        """The indices and the weights. A token that `padding` marks gets the index -1.

        `shared` are the options of `route` for shared experts.
        """
        return route(x, **self._asdict(), **shared, padding=padding, constant_weight=True)
