// Quantising with scales that are 32 wide, as wide as a row, or given; and the gate alone.
#include "quantize/forms.cuh"
#include "quantize/wide.cuh"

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

}  // namespace dg
