// The FP8 GEMM with one scale for each row or tensor. The renderer defines `Config` ahead of this
// file.
#include "gemm/epilogue/store.cuh"
#include "gemm/load/row_scales.cuh"
#include "gemm/load/tma.cuh"
#include "gemm/outline.cuh"

namespace dg {

using Kernel = Gemm<Config, TmaLoader, RowScales, StoreEpilogue>;

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kCtasPerSm)
    dg_aot_gemm_rows(const __grid_constant__ GemmParams p) {
  run_gemm<Kernel>(p);
}

}  // namespace dg
