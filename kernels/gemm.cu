// The FP8 GEMM with 128-wide scale blocks. The renderer defines `Config` ahead of this file; every
// size of the problem is a run-time argument.
#include "gemm/epilogue/store.cuh"
#include "gemm/load/block_scales.cuh"
#include "gemm/load/tma.cuh"
#include "gemm/outline.cuh"

namespace dg {

using Kernel = Gemm<Config, TmaLoader, BlockScales, StoreEpilogue>;

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kCtasPerSm)
    dg_aot_gemm(const __grid_constant__ GemmParams p) {
  run_gemm<Kernel>(p);
}

}  // namespace dg
