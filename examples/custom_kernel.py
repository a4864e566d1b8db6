"""Compiles a kernel of your own with each compiler, and runs it on torch's and CuPy's memory."""

import ctypes
import importlib.util
import sys
from pathlib import Path

import torch

import dg_aot

if not torch.cuda.is_available():
    sys.exit("This example needs a GPU.")

count = 1000
expected = [1 - 0.5 * i for i in range(count)]
for compiler in ("nvrtc", "nvcc"):
    builder = dg_aot.KernelBuilder(
        Path(__file__).with_name("affine.cu"), "affine", compiler=compiler
    )
    try:
        kernel = builder.build()
    except dg_aot.CompileError as error:
        print(f"{compiler}: {error}")
        continue
    arrays = {"torch": torch.arange(count, dtype=torch.float32, device="cuda")}
    if importlib.util.find_spec("cupy"):
        import cupy

        arrays["cupy"] = cupy.array(range(count), dtype=cupy.float32)
    with kernel:
        for library, values in arrays.items():
            # A Python float is packed in 32 bits, so a `double` needs its type spelled out.
            kernel.launch([True, count, values, ctypes.c_double(0.5)], grid=4, block=256)
            print(f"{compiler} on {library}: {'right' if values.tolist() == expected else 'WRONG'}")
print(f"compiled {dg_aot.stats()['compiled']} kernels")
