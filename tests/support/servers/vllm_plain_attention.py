"""Attention in plain torch for one prompt, so that vLLM's models run with no engine."""

import torch
from torch.nn.functional import conv1d, normalize, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper


def _causal(q, k, v, scale, sinks=None):
    """Each is `[tokens, heads, size]`. The prompt is shorter than any sliding window."""
    k, v = (each.float().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = torch.einsum("thd,shd->hts", q.float(), k) * scale
    scores += torch.full((len(q), len(q)), -torch.inf).triu(1)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hts,shd->thd", scores.softmax(2)[..., : len(q)], v).flatten(1).to(q.dtype)


def _usual(self, query, key, value, *_, **__):
    heads = (each.reshape(len(each), -1, self.head_size) for each in (query, key, value))
    return _causal(*heads, self.impl.scale, self.impl.sinks)


def _latent(self, q, latent, k_rotated, **_):
    widened = self.kv_b_proj(latent)[0].view(*q.shape[:2], -1)
    k, v = widened.split([self.qk_nope_head_dim, self.v_head_dim], 2)
    return _causal(q, torch.cat([k, k_rotated.expand(-1, q.shape[1], -1)], 2), v, self.scale)


def _gated_delta(mixed, b, a, out, name):
    layer = get_forward_context().no_compile_layers[getattr(name, "value", name)]
    taps, heads = layer.conv1d.weight.float(), out.shape[1]
    mixed = conv1d(mixed.float().T, taps, padding=taps.shape[2] - 1, groups=len(taps))
    q, k, v = silu(mixed.T[: len(out)]).split([layer.key_dim, layer.key_dim, layer.value_dim], 1)
    q, k = (normalize(each.unflatten(1, (layer.num_k_heads, -1)), dim=2) for each in (q, k))
    q, k = (each.repeat_interleave(heads // layer.num_k_heads, 1) for each in (q, k))
    decay = (-layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)).exp()
    state = torch.zeros(heads, layer.head_k_dim, layer.head_v_dim)
    for at, values in enumerate(v.unflatten(1, (heads, -1))):
        state *= decay[at, :, None, None]
        change = (values - (k[at, :, None] @ state)[:, 0]) * b[at, :, None].sigmoid()
        state += k[at, :, :, None] * change[:, None]
        out[at] = (q[at, :, None] @ state)[:, 0] * layer.head_k_dim**-0.5


def attend_plainly():
    """An indexer would pick all tokens of so short a prompt, so sparse attention is dense."""
    made, run = MLAAttention.__init__, MultiHeadLatentAttentionWrapper.forward

    def densely(self, *given, **named):
        self.is_sparse = False
        return run(self, *given, **named)

    MLAAttention.__init__ = lambda *given, **named: made(*given, **named | {"use_sparse": False})
    MultiHeadLatentAttentionWrapper.forward = densely
    Attention.forward, MLAAttention.forward = _usual, _latent
    gdn_attention.register_cpu_gdn_attention_ops()
    torch.ops.vllm.cpu_gdn_attention_core = _gated_delta
