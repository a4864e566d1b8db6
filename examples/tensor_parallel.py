"""An MLP sharded over ranks: its first layer by columns, and its second by rows.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py

Shards are cut at multiples of 128, so that each keeps whole blocks and their scales.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import gelu

import dg_aot


def mlp(x: Tensor, up: dg_aot.Quantized, down: dg_aot.Quantized) -> Tensor:
    """In FP32, so that the ranks' parts are rounded only once they are added."""
    wide = gelu(dg_aot.gemm(dg_aot.quantize(x), up))
    return dg_aot.gemm(dg_aot.quantize(wide), down, out_dtype=torch.float32)


def shard(weight: dg_aot.Quantized, dim: int) -> dg_aot.Quantized:
    parts = (tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()] for tensor in weight)
    return dg_aot.Quantized(*(part.contiguous() for part in parts))


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start it with: torchrun --nproc-per-node 2 {__file__}")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
    dist.init_process_group("nccl" if on_gpus else "gloo")
    hidden, intermediate = 512, 1024 * dist.get_world_size()
    torch.manual_seed(0)
    x = torch.randn(16, hidden).to(device)
    up = dg_aot.quantize(torch.randn(intermediate, hidden).to(device), (128, 128))
    down = dg_aot.quantize(torch.randn(hidden, intermediate).to(device), (128, 128))

    result = mlp(x, shard(up, 0), shard(down, 1))
    dist.all_reduce(result)

    whole = mlp(x, up, down)
    if dist.get_rank() == 0:
        error = ((result - whole).norm() / whole.norm()).item()
        print(f"relative error against the unsharded MLP on {device}: {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
