// Quantising to block-scaled FP8, and back.
//
// A CTA works in passes of 32 rows by 128 columns. Eight lanes share a row, and each takes two
// vectors of 8 values, so that every access covers whole 32-byte sectors.
#include "common/ordinary.cuh"  // too small for a cubin of its own
#include "ptx/launch.cuh"
#include "quantize/vector.cuh"

namespace dg {

template <bool kGated>
struct ByRows {
  static constexpr int kBlocks = kGated ? 1 : 2;  // side by side, for more loads in flight

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p) {
    const ThreadOrigin<kPassRows, kBlocks * kScaleBlock> at(p);
    Vector8 vectors[2 * kBlocks];
    ptx::wait_for_preceding_kernel();
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      vectors[i].load<kType, kAligned, kGated>(p, at.group, at.row, at.col + 64 * i);
    }
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; i += 2) {
      const int col = at.col + 64 * i;
      const float largest = vectors[i].largest(vectors[i + 1].largest(0.0f));
      const float scale = scale_for(largest_among<8>(largest), p.pow2_scales);
      vectors[i].store<kType, kAligned, kGated>(p, at.group, at.row, col, scale);
      vectors[i + 1].store<kType, kAligned, kGated>(p, at.group, at.row, col + 64, scale);
      if (threadIdx.x % 8 == 0 && at.row < p.rows && col < p.cols) {
        scale_at(p, at.group, at.row, col) = scale;
      }
    }
  }
};

// For small inputs, which are bound by latency: one vector for each thread.
template <bool kGated>
struct ByFewRows {
  static constexpr int kLanes = kScaleBlock / 8;

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p) {
    const ThreadOrigin<kThreads / kLanes, kScaleBlock, kLanes> at(p);
    Vector8 vector;
    ptx::wait_for_preceding_kernel();
    vector.load<kType, kAligned, kGated>(p, at.group, at.row, at.col);
    const float scale = scale_for(largest_among<kLanes>(vector.largest(0.0f)), p.pow2_scales);
    vector.store<kType, kAligned, kGated>(p, at.group, at.row, at.col, scale);
    if (threadIdx.x % kLanes == 0 && at.row < p.rows) scale_at(p, at.group, at.row, at.col) = scale;
  }
};

struct ByBlocks {
  static constexpr int kVectors = 2 * kScaleBlock / kPassRows;

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p) {
    __shared__ float warp_largest[kWarps];
    const ThreadOrigin<kScaleBlock, kScaleBlock> at(p);
    Vector8 vectors[kVectors];
    ptx::wait_for_preceding_kernel();
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const i64 row = at.row + i / 2 * kPassRows;
      vectors[i].load<kType, kAligned>(p, at.group, row, at.col + i % 2 * 64);
      largest = vectors[i].largest(largest);
    }
    largest = largest_among<32>(largest);
    if (ptx::lane() == 0) warp_largest[threadIdx.x / 32] = largest;
    __syncthreads();
    largest = largest_among<kWarps>(warp_largest[threadIdx.x % kWarps]);
    const float scale = scale_for(largest, p.pow2_scales);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const i64 row = at.row + i / 2 * kPassRows;
      vectors[i].store<kType, kAligned>(p, at.group, row, at.col + i % 2 * 64, scale);
    }
    if (threadIdx.x == 0) scale_at(p, at.group, at.row / kScaleBlock, at.col) = scale;
  }
};

template <class Form, FloatType kType>
DG_DEVICE void quantize_as(const QuantizeParams& p) {
  p.aligned ? Form::template run<kType, true>(p) : Form::template run<kType, false>(p);
}

template <class Form>
DG_DEVICE void quantize(const QuantizeParams& p) {
  ptx::launch_dependents();
  if (p.type == FloatType::kBf16) return quantize_as<Form, FloatType::kBf16>(p);
  if (p.type == FloatType::kFp16) return quantize_as<Form, FloatType::kFp16>(p);
  quantize_as<Form, FloatType::kFp32>(p);
}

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
  const ThreadOrigin<kPassRows, 2 * kScaleBlock> at(p);
  ptx::launch_dependents();
  ptx::wait_for_preceding_kernel();
  if (at.row >= p.rows) return;
  const i64 scale_row = p.block_rows == 1 ? at.row : at.row / kScaleBlock;
#pragma unroll
  for (int vector = 0; vector < 4; ++vector) {
    const int col = at.col + 64 * vector;
    if (col >= p.cols) return;
    const float scale = scale_at(p, at.group, scale_row, col);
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
