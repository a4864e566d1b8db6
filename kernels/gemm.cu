// The tuned GEMMs, in any format and with any of three fusions. The prelude names those, and
// defines `Config`. Every size of the problem is a run-time argument.
#include "gemm/epilogue/gate.cuh"
#include "gemm/epilogue/store.cuh"
#include "gemm/load/gather_tokens.cuh"
#include "gemm/outline.cuh"

namespace dg {

// These two are mirrored in dg_aot/matmul/params.py.
struct GatedParams : GemmParams {
  Gating gating;
};

struct GatedExpertsParams : GemmParams {
  Gating gating;
  TokenSource tokens;
  const int* token_of_row;
};

using Plain = Fusion<GemmParams, Scheduler, TmaLoader, StoreEpilogue>;
// The dense GEMM of a gate and an up projection. Its result is the down projection's input.
using Gated = Fusion<GatedParams, Scheduler, TmaLoader, GateEpilogue>;
// The same for a mixture of experts: grouped, with each row's token gathered.
using Moe = Fusion<GatedExpertsParams, Scheduler, GatheringLoader, GateEpilogue>;

DG_GEMM_KERNEL(DG_FUSION)

}  // namespace dg
