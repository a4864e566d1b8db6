"""A shared expert of the routed ones' shape and format, as one more expert of `moe`.

Both kinds of parameters become views of one stack, so vLLM reloads them as it always does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dg_aot.compat.servers.options import has_hooks
from dg_aot.compat.servers.routers import Router
from dg_aot.compat.servers.rules import Gating
from dg_aot.compat.servers.vllm_experts import DgAotExperts
from dg_aot.compat.servers.vllm_experts_base import block_of
from dg_aot.compat.servers.vllm_linear import scale_name
from dg_aot.compat.servers.vllm_mlps import block_of_plain


def _experts_of(layer: Any) -> Any:
    return layer.quant_method.moe_kernel.fused_experts


class SharedExpert:
    def __init__(self, layer: Any, mlp: Any, scale: float) -> None:
        """`scale` is what vLLM would multiply the routed experts' sum by."""
        self._layer, self._mlp, self._scale = layer, mlp, scale
        self.gate, self._parts = getattr(mlp, "expert_gate", None), tuple(mlp.modules())
        self._places = [
            (prefix + name, linear, name)
            for prefix, linear in (("w13_", mlp.gate_up_proj), ("w2_", mlp.down_proj))
            for name in ("weight", scale_name(linear))
        ]
        self._stacks: list[Tensor] = []
        self._addresses: list[int] = []

    @classmethod
    def taken_from(cls, runner: Any) -> SharedExpert | None:
        """The runner then has none. Returns None, and changes nothing, unless it fits."""
        mlp, layer = runner.shared_experts and runner.shared_experts._layer, runner.routed_experts
        if not mlp or block_of_plain(mlp) != block_of(_experts_of(layer)):
            return None
        shared = cls(layer, mlp, runner.routed_scaling_factor)
        if not shared._fits():
            return None
        shared._current_stacks()
        runner._shared_experts, runner.routed_scaling_factor = None, 1.0
        runner._forward_entry, layer.forward_modular = runner._select_forward(), shared.mix
        return shared

    def _fits(self) -> bool:
        layer, mlp, config = self._layer, self._mlp, self._layer.moe_config
        experts = _experts_of(layer)
        return (
            (type(experts), experts.gating) == (DgAotExperts, Gating("silu"))
            and not (config.use_ep or config.has_bias or layer.apply_router_weight_on_input)
            and mlp.down_proj.tp_size == config.tp_size
            and not mlp.down_proj.reduce_results
            and getattr(self.gate, "bias", None) is None
            and all(
                stack is not None and (stack.shape[1:], stack.dtype) == (one.shape, one.dtype)
                for stack, one in self._pairs()
            )
        )

    def _pairs(self) -> list[tuple[Any, Any]]:
        routed = self._layer._parameters
        return [(routed.get(key), linear._parameters[name]) for key, linear, name in self._places]

    def _current_stacks(self) -> list[Tensor]:
        """Stacks the parameters, and does so again if other code has given one new memory."""
        pairs = self._pairs()
        if self._addresses != [each.data_ptr() for pair in pairs for each in pair]:
            self._stacks = [torch.cat([stack.data, one.data[None]]) for stack, one in pairs]
            for (stack, one), whole in zip(pairs, self._stacks, strict=True):
                stack.data, one.data = whole[:-1], whole[-1]
            self._addresses = [each.data_ptr() for pair in pairs for each in pair]
        return self._stacks

    def routed_by(self, router: Router) -> tuple[Router, dict[str, Any]]:
        """The router with the routed experts' whole scale, and the options of its `choose`."""
        options = {"shared_experts": 1, "shared_gate": self.gate and self.gate.weight}
        return router._replace(scale=router.scale * self._scale), options

    def appended(self, x: Tensor, weights: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """The choices of vLLM's own router, and then the shared expert."""
        share = self.gate(x)[0].float().sigmoid() if self.gate else weights.new_ones(len(x), 1)
        index = torch.nn.functional.pad(index, (0, 1), value=len(self._stacks[0]) - 1)
        return torch.cat([weights * self._scale, share], 1), index

    def mix(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **no_shared: None) -> Any:
        """With a hook, the shared expert runs apart. Its index then lies outside the stacks."""
        stacks, is_apart = self._current_stacks(), has_hooks(*self._parts)
        stacks = [stack[:-1] for stack in stacks] if is_apart else stacks
        out = _experts_of(self._layer).mix(x, stacks[:2], stacks[2:], topk_ids, topk_weights, None)
        return out + self._mlp(x) if is_apart else out
