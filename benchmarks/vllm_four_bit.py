"""vLLM 0.26's other 4-bit kernels for BF16 tokens: OpenAI's triton_kernels, and Machete."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.four_bit_models import OAI_SLOPE, Model, Routing, Stack, distinct_weights
from benchmarks.suite import Options
from benchmarks.timing import Call


def is_installed(options: Options) -> bool:
    """Humming's layer needs only one library of vLLM's, and these need all of it."""
    return options.has_peer("vllm") and options.has_peer("vllm.model_executor")


def _swizzled(stack: Stack) -> tuple[Any, Any, Tensor | None]:
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig  # isort: skip

    weight, flex, scale = _swizzle_mxfp4(stack.data, stack.scale)
    precision = PrecisionConfig(weight_scale=scale, flex_ctx=FlexCtx(rhs_data=flex))
    return weight, precision, None if stack.bias is None else stack.bias.float()


class TritonMoe:
    """gpt-oss's layer. `from_choices` and `from_logits` are each a `Layer`."""

    def __init__(self, model: Model) -> None:
        # Importing this also puts vLLM's copy of triton_kernels under that name.
        from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe

        self._model, self._vllm = model, gpt_oss_triton_kernels_moe
        gate_up, down = distinct_weights(model)
        first, second = (
            _swizzled(s.repeated(model.experts)) for s in (gate_up.interleaved(), down)
        )
        self._stacks = first[0], second[0]
        self._config = SimpleNamespace(
            w1_precision=first[1], w2_precision=second[1], w1_bias=first[2], w2_bias=second[2]
        )

    def _call(self, x: Tensor, sorts: Sequence[Callable[[], Any]]) -> Call:
        gate = {"swiglu_alpha": OAI_SLOPE, "swiglu_limit": self._model.limit}
        experts = partial(self._vllm.triton_kernel_fused_experts, quant_config=self._config, **gate)
        top_k = self._model.top_k
        return lambda place: experts(torch.empty_like(x), x, *self._stacks, *sorts[place](), top_k)

    def from_choices(self, x: Tensor, routings: Sequence[Routing]) -> Call:
        sort = self._vllm.make_routing_data
        return self._call(x, [partial(sort, *each, self._model.experts) for each in routings])

    def from_logits(self, x: Tensor, routings: Sequence[Routing]) -> Call:
        """vLLM's default. It also picks the experts, and yet takes fewer launches."""
        from triton_kernels.routing import routing

        unchosen = x.new_full((len(x), self._model.experts), -30.0)
        logits = [unchosen.scatter(1, i.long(), w.log().to(x.dtype)) for i, w in routings]
        return self._call(x, [partial(routing, each, self._model.top_k) for each in logits])


def machete_linear(stack: Stack) -> Callable[[Tensor], Tensor]:
    """The product with the stack's first matrix, in memory of its own."""
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    kind, words = scalar_types.uint4b8, stack.data[0].view(torch.int32)
    weight = ops.machete_prepack_B(words.T, torch.bfloat16, kind, torch.bfloat16)
    scales = {"b_group_scales": stack.scale[0].T.contiguous(), "b_group_size": stack.group}
    return lambda x: ops.machete_mm(x, weight, kind, **scales)
