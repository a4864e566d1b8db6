import ctypes
import sys

import numpy
import pytest
import torch
from support import PROJECT, python, run, same_bits

import dg_aot
from dg_aot import Kernel, KernelBuilder
from dg_aot.compiler.toolchain import find_compiler
from dg_aot.cuda.driver import check, cuda, current_device, driver_major
from dg_aot.cuda.module import Module
from dg_aot.gpus import HOPPER
from dg_aot.matmul.sm90.space import generic_configs, suits
from dg_aot.matmul.spec import gemm_spec
from dg_aot.ops.gemm.trial import trials

pytestmark = pytest.mark.gpu
AFFINE = PROJECT / "examples/affine.cu"


def check_affine(kernel):
    values = torch.ones(100, device="cuda")
    kernel.launch([True, 100, values, numpy.float64(3)], 1, 128)
    kernel.launch(dg_aot.pack(False, 100, values, ctypes.c_double(2)), (1, 1, 1), [128])
    assert (values == -3).all()


def test_a_launch_from_a_context_of_the_callers_own():
    values, device = torch.ones(100, device="cuda"), current_device()
    torch.cuda.synchronize()
    with KernelBuilder(AFFINE, "affine").build() as kernel:
        check_affine(kernel)
        options = [None] if cuda.CUDA_VERSION >= 13000 else []
        context = check(cuda.cuCtxCreate(*options, 0, device.index), "make a context")
        try:
            kernel.launch(dg_aot.pack(False, 100, values, ctypes.c_double(2)), 1, 128, stream=0)
            assert int(cuda.cuCtxGetCurrent()[1]) == int(context)
        finally:
            cuda.cuCtxDestroy(context)
    assert (values == 3).all()


def test_the_example_compiles_only_on_its_first_run():
    pytest.importorskip("cupy")
    first, second = (run(sys.executable, PROJECT / "examples/custom_kernel.py") for _ in range(2))
    assert first.stdout.count(": right") == second.stdout.count(": right") == 4
    assert "compiled 2 kernels" in first.stdout and "compiled 0 kernels" in second.stdout


def test_a_template_with_a_cluster_shared_memory_and_host_memory(tmp_path):
    (source := tmp_path / "ranks.cu").write_text("""
template <class T> __global__ void ranks(T* out) {
  extern __shared__ int memory[];
  asm("mov.u32 %0, %cluster_ctarank;" : "=r"(memory[25000]));
  out[blockIdx.x] = memory[25000];
}""")
    out, stream = torch.zeros(4, dtype=torch.int16).pin_memory(), torch.cuda.Stream()
    with KernelBuilder(source, "ranks<short>").build() as kernel:
        kernel.launch([out.numpy()], 4, 1, smem_bytes=110_000, cluster=2, stream=stream)
    assert out.tolist() == [0, 1, 0, 1]


def test_bad_launches_leave_the_gpu_usable():
    kernel, good = KernelBuilder(AFFINE, "affine").build(), [True, 0, None, numpy.float64(1)]
    other = KernelBuilder(AFFINE, "affine", arch="sm_80").cubin
    for call, message in (
        (lambda: kernel.launch(good, 1, 2048), "2048"),
        (lambda: kernel.launch(good, 1, 32, smem_bytes=1 << 20), "shared memory"),
        (lambda: kernel.launch([True, 0, None, 1.0], 1, 32), "take 20 bytes"),
        (lambda: kernel.launch(b"", 1, 32), "take 0 bytes"),
        (lambda: kernel.launch([True, 1, torch.ones(1), good[3]], 1, 32), "on cpu"),
        (lambda: kernel.launch(good, 3, 32, cluster=2), "cluster"),
        (lambda: Kernel(other, "affine").launch(good, 1, 32), "sm_80"),
        (lambda: Kernel(b"junk", "affine").launch(good, 1, 32), "cubin"),
        (lambda: Kernel(kernel.cubin[:-200], "affine").launch(good, 1, 32), "cubin"),
        (lambda: Kernel(kernel.cubin, "afine").launch(good, 1, 32), "affine"),
    ):
        with pytest.raises(dg_aot.Error, match=message):
            call()
        check_affine(kernel)


def test_unloading_leaks_nothing_and_is_safe_after_a_fork_and_at_exit():
    # Free memory counts other processes too, so it takes rounds until one is undisturbed.
    done = python(f"""
import ctypes, os, torch, dg_aot
cubin = dg_aot.KernelBuilder({str(AFFINE)!r}, "affine").cubin
arguments = dg_aot.pack(False, 0, None, ctypes.c_double(1))
def cycle():
    with dg_aot.Kernel(cubin, "affine") as kernel:
        kernel.launch(arguments, 1, 32)
cycle()
for _ in range(60):
    free = torch.cuda.mem_get_info()[0]
    for _ in range(1000):
        cycle()
    if not (loss := free - torch.cuda.mem_get_info()[0]):
        break
print(loss)
kernel = dg_aot.Kernel(cubin, "affine")
kernel.launch(arguments, 1, 32)
if (child := os.fork()) == 0:
    kernel.unload()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
kernel.launch(arguments, 1, 32)
import atexit; atexit.register(kernel.unload)
""")
    assert int(done.stdout) == 0 and "Error" not in done.stderr


def test_nvcc_gives_the_same_results_as_nvrtc():
    nvcc, trial = find_compiler("nvcc", driver_major()), trials(current_device())[1]
    configs = [each for each in generic_configs() if suits(each, trial.problem)]
    for config in configs[:: len(configs) // 3]:
        module = Module(nvcc.compile(gemm_spec(config).source(HOPPER)).cubin)
        result = trial.run(config, module=module).clone()
        assert same_bits(result, trial.run(config))
