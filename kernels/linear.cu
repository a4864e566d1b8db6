// A linear layer at a few tokens: the GEMM, which here quantises its tokens itself. That saves a
// launch, and gives the same bits. The prelude defines `Config`.
#include "gemm/epilogue/store.cuh"
#include "gemm/load/quantize_tokens.cuh"
#include "gemm/outline.cuh"

namespace dg {

// Mirrored in dg_aot/ops/linear/spec.py. The GEMM is dense, and its `m` fits in one tile.
struct LinearParams : GemmParams {
  TokenSource tokens;
};

using Linear = Fusion<LinearParams, Scheduler, QuantizingLoader, StoreEpilogue>;

DG_GEMM_KERNEL(Linear)

}  // namespace dg
