// The GEMM for weight gradients: both operands have 1x128 scales, K counts tokens, and each group
// sums over a range of them. The renderer defines `Config` ahead of this file.
#include "gemm/outline.cuh"
#include "wgrad/add_epilogue.cuh"
#include "wgrad/k_groups.cuh"
#include "wgrad/token_scales.cuh"

namespace dg {

using Kernel = Gemm<Config, KGroupLoader, TokenScales, AddEpilogue, WgradParams, KGroupScheduler>;

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kCtasPerSm)
    dg_aot_wgrad(const __grid_constant__ WgradParams p) {
  run_gemm<Kernel>(p);
}

}  // namespace dg
