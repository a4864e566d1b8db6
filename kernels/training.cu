// What a backward pass does between its GEMMs.
#include "quantize/by_groups.cuh"
#include "quantize/gate_gradient.cuh"
#include "quantize/transpose.cuh"

namespace dg {

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    dg_aot_quantize_both(const __grid_constant__ BothWaysParams p) {
  quantize<BothWays>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    dg_aot_quantize_both_by_groups(const __grid_constant__ BothWaysParams p) {
  quantize<BothWaysByGroups>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    dg_aot_gate_gradient(const __grid_constant__ GateGradientParams p) {
  write_gate_gradient(p);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    dg_aot_transpose(const __grid_constant__ TransposeParams p) {
  transpose(p);
}

}  // namespace dg
