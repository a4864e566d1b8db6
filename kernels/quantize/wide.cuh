// The forms whose scales cover whole rows, or are given, and the gate with no scales at all.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/launch.cuh"
#include "quantize/vector.cuh"
#include "quantize/whole_rows.cuh"

namespace dg {

template <bool kGated>
struct ByWholeRows {
  template <FloatType kType, bool kAligned>
  struct Vector : Vector8 {
    static constexpr int kHeld = !kAligned ? 1 : kGated ? 2 : 4;

    DG_DEVICE void load(const QuantizeParams& p, u32 group, u32 row, int col) {
      if (kAligned) __builtin_assume(p.floats.col_stride == 1);  // which shortens the addresses
      Vector8::load<kType, kAligned, kGated>(p, group, row, col);
    }

    DG_DEVICE void store(const QuantizeParams& p, u32 group, u32 row, int col, float scale) const {
      if (kAligned) __builtin_assume(p.fp8.col_stride == 1);
      Vector8::store<kType, kAligned, kGated>(p, group, row, col, scale);
    }

    DG_DEVICE static float row_scale(const QuantizeParams& p, float largest) {
      return scale_for(largest, p.pow2_scales);
    }

    DG_DEVICE static void store_scale(const QuantizeParams& p, u32 group, u32 row, float scale) {
      scale_at(p, group, row, 0) = scale;
    }

    DG_DEVICE static void prefetch(const QuantizeParams& p, u32 group, u32 row, u32 thread) {
      const u32 col = thread * (128 / size_of(kType));
      if (!kAligned || col >= u32(p.cols) << (kGated && p.gate.has_gate)) return;
      ptx::prefetch_line(address_of(p.floats, size_of(kType), group, row, col));
    }
  };

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p, u32 cta) {
    convert_rows<Vector<kType, kAligned>>(p, cta);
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
