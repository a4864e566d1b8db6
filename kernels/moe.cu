// What comes before and after the two GEMMs of a mixture of experts.
#include "moe/sort.cuh"
#include "moe/sum.cuh"
#include "quantize/forms.cuh"
#include "quantize/wide.cuh"

namespace dg {

// Mirrored in dg_aot/ops/moe/params.py.
struct RouteParams {
  Choices choices;
  Sorting sorting;
  QuantizeParams quantize;
};

// The first CTAs sort the pairs, while the others quantise the tokens.
template <class Form>
DG_DEVICE void route(const RouteParams& p) {
  if (blockIdx.x >= p.sorting.ctas) return quantize<Form>(p.quantize, blockIdx.x - p.sorting.ctas);
  ptx::launch_dependents();
  Sorter<kThreads>(p.choices, p.sorting).place(blockIdx.x);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    dg_aot_moe_count(const __grid_constant__ RouteParams p) {
  ptx::launch_dependents();
  Sorter<kThreads>(p.choices, p.sorting).count(blockIdx.x);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    dg_aot_moe_route(const __grid_constant__ RouteParams p) {
  route<ByRows<false>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    dg_aot_moe_route_few_rows(const __grid_constant__ RouteParams p) {
  route<ByFewRows<false>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    dg_aot_moe_route_whole(const __grid_constant__ RouteParams p) {
  route<ByWholeRows<false>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    dg_aot_moe_sum(const __grid_constant__ SumParams p) {
  ptx::launch_dependents();
  if (p.type == FloatType::kBf16) return sum_rows<FloatType::kBf16>(p);
  if (p.type == FloatType::kFp16) return sum_rows<FloatType::kFp16>(p);
  sum_rows<FloatType::kFp32>(p);
}

}  // namespace dg
