"""Written against DeepGEMM alone. Saves its results to the file that is its first argument."""

import sys

import deep_gemm
import torch
from deep_gemm.utils import per_block_cast_to_fp8, per_token_cast_to_fp8
from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor

torch.set_default_device(sys.argv[2])
torch.manual_seed(0)
n, k, groups = 512, 1024, 3


def cast(function, *shape):
    pairs = [function(x, use_ue8m0=False) for x in torch.randn(shape).bfloat16()]
    return tuple(map(torch.stack, zip(*pairs, strict=True)))


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


align = deep_gemm.get_mk_alignment_for_contiguous_layout()
deep_gemm.set_num_sms(deep_gemm.get_num_sms() - 12)
a, b = cast(per_token_cast_to_fp8, groups, 2 * align, k), cast(per_block_cast_to_fp8, groups, n, k)
counts = torch.tensor([2 * align, align + 5, 2 * align - 1], dtype=torch.int32)
used = torch.arange(2 * align) < counts[:, None]
rows = (a[0].flatten(0, 1), get_mn_major_tma_aligned_tensor(a[1].flatten(0, 1)))

dense, contiguous, by_ends, masked = (zeros(groups * 2 * align, n) for _ in range(4))
deep_gemm.fp8_gemm_nt(rows, (b[0][0], b[1][0]), dense, disable_ue8m0_cast=True)
m_indices = torch.where(used, torch.arange(groups)[:, None], -1).flatten().int()
deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, b, contiguous, m_indices)
ends = (counts + 2 * align * torch.arange(groups)).int()
deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, b, by_ends, ends, use_psum_layout=True)
deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, masked.view(groups, -1, n), counts, expected_m=align)

results = {"dense": dense, "contiguous": contiguous, "by ends": by_ends, "masked": masked}
torch.save({name: result[used.flatten()].cpu() for name, result in results.items()}, sys.argv[1])
