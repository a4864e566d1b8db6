// The forms whose scales cover whole rows, or are given, and the gate with no scales at all.
#pragma once

#include "ptx/launch.cuh"
#include "quantize/vector.cuh"

namespace dg {

// A CTA, of any number of warps, takes one row. What its registers cannot hold is read twice.
template <bool kGated>
struct ByWholeRows {
  static constexpr int kHeld = kGated ? 2 : 4;  // `Conversion` in ops/quantize/spec.py knows

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p, u32 cta) {
    __shared__ float warp_largest[32];
    const u32 group = cta / u32(p.rows), row = cta % u32(p.rows);
    const u32 first = 8 * threadIdx.x, step = 8 * blockDim.x;
    Vector8 held[kHeld], other;
    ptx::wait_for_preceding_kernel();
    if (p.row_count && row >= *p.row_count) return;
    float largest = 0.0f;
#pragma unroll 1
    for (u32 col = first + kHeld * step; col < p.cols; col += step) {
      other.load<kType, kAligned, kGated>(p, group, row, col);
      largest = other.largest(largest);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held[i].template load<kType, kAligned, kGated>(p, group, row, first + i * step);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) largest = held[i].largest(largest);
    largest = largest_in_warp(largest);
    if (ptx::lane() == 0) warp_largest[threadIdx.x / 32] = largest;
    __syncthreads();
    largest = largest_in_warp(ptx::lane() < blockDim.x / 32 ? warp_largest[ptx::lane()] : 0.0f);
    const float scale = scale_for(largest, p.pow2_scales);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held[i].template store<kType, kAligned, kGated>(p, group, row, first + i * step, scale);
    }
#pragma unroll 1
    for (u32 col = first + kHeld * step; col < p.cols; col += step) {
      other.load<kType, kAligned, kGated>(p, group, row, col);
      other.store<kType, kAligned, kGated>(p, group, row, col, scale);
    }
    if (threadIdx.x == 0) scale_at(p, group, row, 0) = scale;
  }
};

// The scales are read, in blocks of any size. Values past FP8's range saturate.
template <int kVectors>
struct ByGivenScales {
  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p, u32 cta) {
    const ThreadOrigin<kThreads / 16, kVectors * 128, 16> at(p, cta);
    Vector8 vectors[kVectors];
    float scales[kVectors];
    ptx::wait_for_preceding_kernel();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int col = at.col + 128 * i;
      vectors[i].template load<kType, kAligned>(p, at.group, at.row, col);
      scales[i] = scale_of(p, at.group, min(at.row, p.rows - 1), min(col, p.cols - 1));
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors[i].clamp(512.0f * fabsf(scales[i]));  // so that no quotient overflows
      vectors[i].template store<kType, kAligned>(p, at.group, at.row, at.col + 128 * i, scales[i]);
    }
  }
};

// The gated values stay 16-bit floats.
struct GateAlone {
  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p, u32 cta) {
    const ThreadOrigin<kThreads / 16, 128, 16> at(p, cta);
    Vector8 vector;
    ptx::wait_for_preceding_kernel();
    vector.load<kType, kAligned, true>(p, at.group, at.row, at.col);
    if (at.row >= p.rows || at.col >= p.cols) return;
    u8* const address = address_of(p.fp8, 2, at.group, at.row, at.col);
    const FloatType type = p.result_type == FloatType::kBf16 ? FloatType::kBf16 : FloatType::kFp16;
    if (kAligned) return store_eight(type, address, vector.values);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (at.col + i < p.cols) store_one(type, address + 2 * i, vector.values[i]);
    }
  }
};

}  // namespace dg
