// Quantising with scales that are 32 wide, a row wide, or given; the gate alone; and widening.
#include "quantize/forms.cuh"
#include "quantize/wide.cuh"
#include "quantize/widen.cuh"

namespace dg {

#define DG_QUANTIZE(name, threads, ctas, ...)                            \
  extern "C" __global__ void __launch_bounds__(threads, ctas)            \
      dg_aot_quantize_##name(const __grid_constant__ QuantizeParams p) { \
    quantize<__VA_ARGS__>(p);                                            \
  }

DG_QUANTIZE(narrow, kThreads, 4, ByRows<false, kNarrowBlock>)
DG_QUANTIZE(few_narrow, kThreads, 8, ByFewRows<false, kNarrowBlock>)
DG_QUANTIZE(narrow_gated, kThreads, 4, ByRows<true, kNarrowBlock>)
DG_QUANTIZE(narrow_blocks, kThreads, 4, ByNarrowBlocks)
DG_QUANTIZE(whole, 1024, 1, ByWholeRows<false>)
DG_QUANTIZE(whole_gated, 1024, 1, ByWholeRows<true>)
DG_QUANTIZE(given, kThreads, 3, ByGivenScales<4>)
DG_QUANTIZE(few_given, kThreads, 6, ByGivenScales<1>)
DG_QUANTIZE(nothing_gated, kThreads, 6, GateAlone)

extern "C" __global__ void __launch_bounds__(1024, 1)
    dg_aot_widen(const __grid_constant__ QuantizeParams p) {
  ptx::launch_dependents();
  convert_rows<WideningVector>(p, blockIdx.x);
}

}  // namespace dg
