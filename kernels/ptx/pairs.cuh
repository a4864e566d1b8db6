// Arithmetic on two 16-bit floats in one register. It keeps subnormal values, at full speed.
#pragma once

#include "common/types.cuh"

namespace dg::ptx {

// One half of `pair`, twice. The instruction that takes it does this for free.
DG_DEVICE u32 both(u32 pair, int half) {
  u32 low, high;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l}; }" : "=r"(low) : "r"(pair));
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h}; }" : "=r"(high) : "r"(pair));
  return half ? high : low;
}

DG_DEVICE u32 multiply_pairs(FloatType type, u32 x, u32 y) {
  u32 result;
  if (type == FloatType::kBf16) {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(x), "r"(y));
  } else {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(x), "r"(y));
  }
  return result;
}

DG_DEVICE u32 fma_pairs(FloatType type, u32 x, u32 y, u32 z) {
  u32 result;
  if (type == FloatType::kBf16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  }
  return result;
}

}  // namespace dg::ptx
