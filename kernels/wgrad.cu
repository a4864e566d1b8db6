// The GEMM for weight gradients: both operands have 1x128 scales, K counts tokens, and each group
// sums over a range of them. The prelude defines `Config`.
#include "gemm/outline.cuh"
#include "wgrad/add_epilogue.cuh"
#include "wgrad/k_groups.cuh"

namespace dg {

using Wgrad = Fusion<WgradParams, KGroupScheduler, KGroupLoader, AddEpilogue>;

DG_GEMM_KERNEL(Wgrad)

}  // namespace dg
