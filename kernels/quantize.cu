// Quantising to FP8 with 128-wide scale blocks, and back from any blocks.
#include "common/ordinary.cuh"  // too small for a cubin of its own
#include "quantize/forms.cuh"

namespace dg {

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    dg_aot_quantize_rows(const __grid_constant__ QuantizeParams p) {
  quantize<ByRows<false>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 8)
    dg_aot_quantize_few_rows(const __grid_constant__ QuantizeParams p) {
  quantize<ByFewRows<false>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 6)
    dg_aot_quantize_few_gated(const __grid_constant__ QuantizeParams p) {
  quantize<ByFewRows<true>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    dg_aot_quantize_gated(const __grid_constant__ QuantizeParams p) {
  quantize<ByRows<true>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    dg_aot_quantize_blocks(const __grid_constant__ QuantizeParams p) {
  quantize<ByBlocks>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    dg_aot_dequantize(const __grid_constant__ QuantizeParams p) {
  const ThreadOrigin<kPassRows, 2 * kScaleBlock> at(p, blockIdx.x);
  ptx::launch_dependents();
  ptx::wait_for_preceding_kernel();
  if (at.row >= p.rows) return;
#pragma unroll
  for (int vector = 0; vector < 4; ++vector) {
    const int col = at.col + 64 * vector;
    if (col >= p.cols) return;
    const float scale = scale_of(p, at.group, at.row, col);
    const u8* source = address_of(p.fp8, 1, at.group, at.row, col);
    u8* destination = address_of(p.floats, size_of(p.type), at.group, at.row, col);
    if (p.aligned) {
      const u64 bits = *reinterpret_cast<const u64*>(source);
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = widen_fp8(u8(bits >> (8 * i))) * scale;
      store_eight(p.type, destination, values);
    } else {
#pragma unroll 1
      for (int i = 0; i < min(8, p.cols - col); ++i) {
        const float value = widen_fp8(source[i * p.fp8.col_stride]) * scale;
        store_one(p.type, destination + i * size_of(p.type), value);
      }
    }
  }
}

}  // namespace dg
