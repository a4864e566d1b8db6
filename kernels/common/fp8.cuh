// A block's maximum and scale, and conversions to and from FP8 (E4M3).
#pragma once

#include "common/types.cuh"

namespace dg {

constexpr float kFp8Max = 448.0f, kSmallestScale = 0x1p-126f;

// Unlike fmaxf and fminf, these keep a NaN, so that bad input shows in the result.
DG_DEVICE float larger(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DG_DEVICE float lesser(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Of kLanes lanes that lie kStep apart.
template <int kLanes, int kStep = 1>
DG_DEVICE float largest_among(float value) {
#pragma unroll
  for (int distance = kStep; distance < kLanes * kStep; distance *= 2) {
    value = larger(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Magnitudes are ordered as their bits are, with a NaN on top.
DG_DEVICE float largest_in_warp(float magnitude) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(magnitude)));
}

DG_DEVICE float scale_for(float largest, bool pow2) {
  const float scale = larger(largest / kFp8Max, kSmallestScale);
  if (!pow2 || scale != scale) return scale;
  // Any set bit of the fraction carries into the exponent.
  return __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
}

// The power-of-two scale of a type's largest values, some of which round up to 256 times this and
// so past the type's range. They stop at 240. No other scale gets this large.
__host__ __device__ constexpr float top_scale(FloatType type) {
  return type == FloatType::kFp16 ? 0x1p8f : 0x1p120f;
}

DG_DEVICE u32 at_most_240(u32 four) {
  const u32 overflows = (four & 0x7f7f7f7f) + 0x08080808 & 0x80808080;  // 256 is 0x78
  return four - (overflows >> 7);
}

DG_DEVICE u32 fp8_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Divides eight values, which came from `type`, by their scale and rounds them. Values that are
// themselves approximate, as a gate's are, need no exact quotient.
template <bool kExact = true>
DG_DEVICE void to_fp8(FloatType type, const float (&values)[8], float scale, u32 (&words)[2]) {
  const float inverse = 1.0f / scale;
  // One Newton step turns the product into the correctly rounded quotient.
  const auto divide = [&](float value) {
    const float guess = value * inverse;
    return kExact ? fmaf(-fmaf(guess, scale, -value), inverse, guess) : guess;
  };
  words[0] = words[1] = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    words[i / 2] |= fp8_pair(divide(values[2 * i]), divide(values[2 * i + 1])) << (i % 2 * 16);
  }
  if (scale == top_scale(type)) {
    words[0] = at_most_240(words[0]), words[1] = at_most_240(words[1]);
  }
}

// A bare exponent: 0 is 2^-127, and 255 a NaN.
DG_DEVICE float widen_e8m0(u8 exponent) {
  const float value = __uint_as_float(max(u32(exponent) << 23, 1u << 22));
  return fmaf(value, 0.0f, value);
}

DG_DEVICE float widen_fp8(u8 bits) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bits)));
  return widen(FloatType::kFp16, u16(pair));
}

}  // namespace dg
