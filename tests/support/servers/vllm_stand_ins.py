"""What stands in on the CPU for the kernels that vLLM has only on a GPU."""

from contextlib import suppress
from unittest.mock import Mock

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, mxfp8, nvfp4
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router, router_factory

from dg_aot.compat.servers.vllm_kernel import replace_everywhere


def stand_in_for_its_kernels():
    """vLLM picks a kernel of its own before we are asked, and has none of these for the CPU."""

    def inert(*args, **kwargs):
        return Mock(input_quant_key=lambda: None)

    inert.__name__, inert.supports_batch_invariance = "inert", lambda: True
    answers = {
        (linear, "init_mxfp4_linear_kernel"): inert(),
        (linear, "init_mxfp8_linear_kernel"): inert(),
        (linear, "init_nvfp4_linear_kernel"): inert(),
        (linear, "choose_mp_linear_kernel"): inert,
        (mxfp4, "select_mxfp4_moe_backend"): (mxfp4.Mxfp4MoeBackend.MARLIN, MarlinExperts),
        (mxfp4, "select_deepseek_v4_mxfp4_moe_backend"): (
            mxfp4.Mxfp4MoeBackend.MARLIN,
            MarlinExperts,
        ),
        (mxfp8, "select_mxfp8_moe_backend"): (fp8.Fp8MoeBackend.MARLIN, MarlinExperts),
        (nvfp4, "select_nvfp4_moe_backend"): (nvfp4.NvFp4MoeBackend.MARLIN, MarlinExperts),
        (int_wna16, "select_wna16_moe_backend"): (int_wna16.WNA16MoEBackend.MARLIN, MarlinExperts),
    }
    for (module, name), answer in answers.items():
        replace_everywhere(name, getattr(module, name), Mock(return_value=answer))
    with suppress(ImportError):  # from 0.35, DeepSeek-V4 has a method of its own on Hopper
        from vllm.models.deepseek_v4 import quant_config
        from vllm.models.deepseek_v41.nvidia.quantization import MarlinMxfp4MoEMethod

        quant_config.Mxfp4MoEMethod = MarlinMxfp4MoEMethod
    torch.cuda.Event = Mock  # DeepSeek-V4's attention makes some
    torch.ops._C.convert_weight_packed = torch.clone  # and packs a weight


def route_as_on_a_gpu():
    """vLLM then builds its GPU's routers, and keeps the weights of float layers."""

    def top_k(score):
        def choose(weights, index, _, logits, renormalize, bias=None, scale=1.0, *_rest, **_named):
            scores = score(logits.float())
            index.copy_((scores if bias is None else scores + bias).topk(index.shape[1]).indices)
            weights.copy_(scores.gather(1, index.long()))
            weights *= scale / (weights.sum(1, keepdim=True) if renormalize else 1)

        return choose

    def with_roots(weights, index, unused, logits, renormalize, scale, bias, *_others, **_named):
        choose = top_k(lambda logits: torch.nn.functional.softplus(logits).sqrt())
        choose(weights, index, unused, logits, renormalize, bias, scale)

    _custom_ops.topk_softmax = top_k(lambda logits: logits.softmax(1))
    _custom_ops.topk_sigmoid = top_k(torch.sigmoid)
    _custom_ops.topk_hash_softplus_sqrt = with_roots
    router_factory.current_platform = Mock(is_cpu=lambda: False)
    grouped_topk_router.grouped_topk = grouped_topk_router.grouped_topk.__wrapped__
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(
        layer, "cpu_linear", torch.nn.functional.linear
    )
