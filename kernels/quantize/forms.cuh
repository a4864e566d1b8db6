// The ways in which a CTA quantises its part of a tensor.
//
// It works in passes of 32 rows by 128 columns. Eight lanes share a row, and each takes two vectors
// of 8 values, so that every access covers whole 32-byte sectors.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/launch.cuh"
#include "quantize/vector.cuh"

namespace dg {

template <bool kGated, int kWidth = kScaleBlock>
struct ByRows {
  // The lanes that share a scale, and the vectors of each.
  static constexpr int kLanes = smaller(kWidth / 8, 8), kVectors = kWidth / (8 * kLanes);
  static constexpr int kBlocks = kGated ? 1 : 2;  // side by side, for more loads in flight

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p, u32 cta) {
    const ThreadOrigin<kPassRows, kBlocks * kScaleBlock> at(p, cta);
    Vector8 vectors[2 * kBlocks];
    ptx::wait_for_preceding_kernel();
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      vectors[i].load<kType, kAligned, kGated>(p, at.group, at.row, at.col + 64 * i);
    }
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; i += kVectors) {
      const int col = at.col + 64 * i;
      const float largest = vectors[i].largest(kVectors > 1 ? vectors[i | 1].largest(0.0f) : 0.0f);
      const float scale = scale_for(largest_among<kLanes>(largest), p.pow2_scales);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        vectors[i + v].store<kType, kAligned, kGated>(p, at.group, at.row, col + 64 * v, scale);
      }
      if (threadIdx.x % kLanes == 0 && at.row < p.rows && col < p.cols) {
        scale_at<kWidth>(p, at.group, at.row, col) = scale;
      }
    }
  }
};

// For small inputs, which are bound by latency: one vector for each thread.
template <bool kGated, int kWidth = kScaleBlock>
struct ByFewRows {
  static constexpr int kRowLanes = kScaleBlock / 8, kLanes = kWidth / 8;

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p, u32 cta) {
    const ThreadOrigin<kThreads / kRowLanes, kScaleBlock, kRowLanes> at(p, cta);
    Vector8 vector;
    ptx::wait_for_preceding_kernel();
    vector.load<kType, kAligned, kGated>(p, at.group, at.row, at.col);
    const float scale = scale_for(largest_among<kLanes>(vector.largest(0.0f)), p.pow2_scales);
    vector.store<kType, kAligned, kGated>(p, at.group, at.row, at.col, scale);
    if (threadIdx.x % kLanes == 0 && at.row < p.rows && at.col < p.cols) {
      scale_at<kWidth>(p, at.group, at.row, at.col) = scale;
    }
  }
};

struct ByBlocks {
  static constexpr int kVectors = 2 * kScaleBlock / kPassRows;

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p, u32 cta) {
    __shared__ float warp_largest[kWarps];
    const ThreadOrigin<kScaleBlock, kScaleBlock> at(p, cta);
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

// Each warp takes a block of 32 by 32.
struct ByNarrowBlocks {
  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p, u32 cta) {
    // A warp's four lanes for each row would start 8 rows below those of the warp before it.
    const ThreadOrigin<kNarrowBlock, kWarps * kNarrowBlock, 4> at(p, cta);
    const int warp = threadIdx.x / 32, col = at.col + warp * kNarrowBlock;
    const i64 row = at.row - 8 * warp;
    Vector8 vectors[4];
    ptx::wait_for_preceding_kernel();
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      vectors[i].load<kType, kAligned>(p, at.group, row + 8 * i, col);
      largest = vectors[i].largest(largest);
    }
    const float scale = scale_for(largest_in_warp(largest), p.pow2_scales);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      vectors[i].store<kType, kAligned>(p, at.group, row + 8 * i, col, scale);
    }
    if (ptx::lane() == 0 && col < p.cols) {
      scale_at<kNarrowBlock>(p, at.group, row / kNarrowBlock, col) = scale;
    }
  }
};

template <class Form, FloatType kType>
DG_DEVICE void quantize_as(const QuantizeParams& p, u32 cta) {
  p.aligned ? Form::template run<kType, true>(p, cta) : Form::template run<kType, false>(p, cta);
}

DG_DEVICE void prefetch(const Prefetch& p) {
  const u32 ctas = gridDim.x - p.first_cta, first = blockIdx.x - p.first_cta + threadIdx.x * ctas;
#pragma unroll 1
  for (u32 row = first; row < p.rows; row += ctas * blockDim.x) {
    ptx::prefetch_bytes(p.data + row * p.stride, p.row_bytes);
  }
}

template <class Form>
DG_DEVICE void quantize(const QuantizeParams& p, u32 cta = blockIdx.x) {
  ptx::launch_dependents();
  if (p.weights.first_cta && cta >= p.weights.first_cta) return prefetch(p.weights);
  if (p.type == FloatType::kBf16) return quantize_as<Form, FloatType::kBf16>(p, cta);
  if (p.type == FloatType::kFp16) return quantize_as<Form, FloatType::kFp16>(p, cta);
  quantize_as<Form, FloatType::kFp32>(p, cta);
}

}  // namespace dg
