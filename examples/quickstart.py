"""One FP8 GEMM, on the GPU if there is one: its kernel, its error and its speed."""

import time

import torch

import dg_aot

device = "cuda" if torch.cuda.is_available() else "cpu"
m, n, k = 128, 7168, 2048  # a layer of DeepSeek-V3
a = dg_aot.quantize(torch.randn(m, k, device=device))
b = dg_aot.quantize(torch.randn(n, k, device=device), block=(128, 128))
out = dg_aot.gemm(a, b)

exact = dg_aot.dequantize(a).double() @ dg_aot.dequantize(b).double().T
error = ((out - exact).norm() / exact.norm()).item()

calls = 1000 if device == "cuda" else 2
start = time.perf_counter()
for _ in range(calls):
    dg_aot.gemm(a, b, out=out)
torch.get_device_module(device).synchronize()
time_us = (time.perf_counter() - start) / calls * 1e6

if device == "cuda":
    print(f"device: {torch.cuda.get_device_name()}\nkernel: {dg_aot.explain(m, n, k)}")
else:
    print(f"device: cpu\nkernel: the CPU reference; with a GPU, {dg_aot.explain(m, n, k)}")
print(f"error:  {error:.2e} against FP64")
print(f"speed:  {time_us:.1f} us an eager call, {2 * m * n * k / time_us / 1e6:.3g} TFLOPS")
