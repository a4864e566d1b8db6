// The FP8 GEMM with 32-wide scale blocks. The renderer defines `Config` ahead of this file.
#include "gemm/epilogue/store.cuh"
#include "gemm/load/narrow_scales.cuh"
#include "gemm/load/tma.cuh"
#include "gemm/outline.cuh"

namespace dg {

using Kernel = Gemm<Config, TmaLoader, NarrowScales, StoreEpilogue>;

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kCtasPerSm)
    dg_aot_gemm_narrow(const __grid_constant__ GemmParams p) {
  run_gemm<Kernel>(p);
}

}  // namespace dg
