"""Quantised twins of transformers' own kinds of layer. Importing this imports transformers."""

from __future__ import annotations

import torch
from torch import Tensor
from transformers import pytorch_utils

from dg_aot.nn.autograd import FrozenGroups, refusing
from dg_aot.nn.experts import Experts
from dg_aot.nn.linear import Linear, Projection
from dg_aot.nn.weight import Weight


class Conv1D(Projection, pytorch_utils.Conv1D):
    """GPT-2's linear layer. PEFT knows by its class that the weight is `[K, N]`."""

    def __init__(self, nx: int, nf: int, *_: object) -> None:
        torch.nn.Module.__init__(self)
        self.nf, self.nx = self.out_features, self.in_features = nf, nx
        for name in "weight", "bias", "input_scale":
            self.register_parameter(name, None)


class GroupedLinear(Linear):
    """DeepSeek-V4's, in which each group of `x[..., G, K]` has its own rows of the weight."""

    n_groups: int

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(weight := self.weight, Weight):
            return self.float_forward(input)  # type: ignore[return-value]
        groups, scales = self.n_groups, weight.scales
        scales = scales.expand(groups, -1) if len(scales) == 1 else scales
        x = refusing(input, weight).reshape(-1, *input.shape[-2:]).transpose(0, 1)
        weights = (each.unflatten(0, (groups, -1)) for each in (weight.codes, scales))
        result: Tensor = FrozenGroups.apply(x, *weights, self.pow2_scales)  # type: ignore[no-untyped-call]
        return result.transpose(0, 1).reshape(*input.shape[:-1], result.shape[-1]).contiguous()


class SortedExperts(Experts):
    """Llama-4's, whose input holds as many rows for each expert, in turn."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        if not all(isinstance(getattr(self, name), Weight) for name in self.weight_names):
            return self.float_forward(hidden_states)  # type: ignore[return-value]
        x = hidden_states.reshape(-1, self.hidden_size)
        index = torch.arange(len(x), device=x.device)[:, None] // (len(x) // self.num_experts or 1)
        return super().forward(x, index, x.new_ones(index.shape))
