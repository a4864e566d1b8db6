// FP8 tokens widened to 16 bits, for the GEMMs that multiply those.
#pragma once

#include "quantize/whole_rows.cuh"

namespace dg {

// Eight aligned FP8 values, and their block's FP32 scale. With `row_scales`, each row is divided by
// the power of two that brings its largest scale between 64 and 128, where 448 times it fits FP16.
struct WideningVector {
  static constexpr int kHeld = 4;
  uint2 bits;
  float scale;

  DG_DEVICE void load(const QuantizeParams& p, u32 group, u32 row, int col) {
    __builtin_assume(p.fp8.col_stride == 1);
    col = min(col, p.cols - 8);  // as in `Vector8`, so that the loads need no branch
    bits = *reinterpret_cast<const uint2*>(address_of(p.fp8, 1, group, row, col));
    scale = load_scale(p.scale, false, group, row, col >> p.col_shift);
    // Zeros may have any scale, which must not count. One that is not finite still gives NaN.
    scale *= (bits.x | bits.y) & 0x7f7f7f7f ? 1.0f : 0.0f;
  }

  DG_DEVICE float largest(float so_far) const { return larger(so_far, fabsf(scale)); }

  DG_DEVICE void store(const QuantizeParams& p, u32 group, u32 row, int col, float of_row) const {
    if (col >= p.cols) return;
    const float factor = scale * __uint_as_float((254 << 23) - __float_as_uint(of_row));
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const u16 two = (i < 4 ? bits.x : bits.y) >> i % 4 * 8;
      u32 pair;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two));
      values[i] = widen(FloatType::kFp16, u16(pair)) * factor;
      values[i + 1] = widen(FloatType::kFp16, u16(pair >> 16)) * factor;
    }
    __builtin_assume(p.floats.col_stride == 1);
    u8* const address = address_of(p.floats, 2, group, row, col);
    if (p.type == FloatType::kBf16) return store_eight(FloatType::kBf16, address, values);
    store_eight(FloatType::kFp16, address, values);
  }

  // It is always finite and normal, so a scale that is not finite stays so in its block's values.
  DG_DEVICE static float row_scale(const QuantizeParams& p, float largest) {
    const u32 exponent = max(__float_as_uint(largest) >> 23 & 0xff, 7u) - 6;
    return p.row_scales ? __uint_as_float(exponent << 23) : 1.0f;
  }

  DG_DEVICE static void store_scale(const QuantizeParams& p, u32 group, u32 row, float of_row) {
    if (p.row_scales) p.row_scales[group * p.rows + row] = of_row;
  }

  DG_DEVICE static void prefetch(const QuantizeParams&, u32, u32, u32) {}
};

}  // namespace dg
