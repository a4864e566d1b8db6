"""A whole mixture-of-experts layer on `grouped_gemm`, beside the same layer in BF16.

`dg_aot.nn.Experts` packages these steps.
"""

import torch
from torch.nn.functional import silu

import dg_aot

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, hidden, intermediate, experts, top_k = 96, 2048, 768, 8, 2  # Qwen3-30B-A3B's widths
torch.manual_seed(0)
x = torch.randn(tokens, hidden, device=device).bfloat16()
router = (torch.randn(experts, hidden, device=device) / hidden**0.5).bfloat16()
gate_up = (torch.randn(experts, 2 * intermediate, hidden, device=device) / hidden**0.5).bfloat16()
down = (torch.randn(experts, hidden, intermediate, device=device) / intermediate**0.5).bfloat16()
gate_up_fp8, down_fp8 = dg_aot.quantize(gate_up, (128, 128)), dg_aot.quantize(down, (128, 128))

# Route: sort the (token, expert) pairs by expert. Nothing here waits for the GPU.
weights, chosen = (x @ router.T).softmax(-1).topk(top_k)
sorted_experts, order = chosen.flatten().sort(stable=True)
ends = torch.searchsorted(sorted_experts, torch.arange(experts, device=device), right=True)

# Gate and up, activation, down.
wide = dg_aot.grouped_gemm(dg_aot.quantize(x[order // top_k]), gate_up_fp8, ends)
rows = dg_aot.grouped_gemm(dg_aot.silu_mul_quantize(wide), down_fp8, ends)

# Combine: put the rows back in the tokens' order, and weigh them.
result = (rows[order.argsort()].view(tokens, top_k, hidden) * weights[..., None]).sum(1)

expected = torch.zeros(tokens, hidden, device=device)
for expert in range(experts):
    token, slot = torch.where(chosen == expert)
    gate, up = (x[token] @ gate_up[expert].T).chunk(2, -1)
    expected[token] += (silu(gate) * up) @ down[expert].T * weights[token, slot, None]
error = ((result - expected).norm() / expected.norm()).item()
print(f"relative error against BF16 on {device}: {error:.3f}")
# FP8 keeps 3 bits of fraction, so each of the four rounded tensors adds about 3%.
raise SystemExit(error > 0.08)
