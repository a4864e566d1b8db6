// A gated activation. Mirrored in dg_aot/kernel/operands.py.
#pragma once

#include "common/fp8.cuh"

namespace dg {

// All but one are gate / (1 + 2^(gate (linear + cubic gate^2))) * (up_scale up + up_offset), of a
// clamped gate and up. A squared ReLU is that too, with one value in both roles.
struct Gate {
  enum Kind : int { kSilu, kGeneral, kSitu };  // the first has no limit

  Kind kind;
  float linear, cubic;
  float limit, up_floor;  // infinite without any
  float up_scale, up_offset;
  int has_gate;

  DG_DEVICE void clamp(float& gate, float& up) const {
    gate = lesser(gate, limit);
    up = larger(lesser(up, limit), up_floor);
  }

  // The roundings are spelled out, so that every kernel gives the same bits, and so that kGeneral
  // gives those of kSilu.
  template <Kind kKind>
  DG_DEVICE float apply(float gate, float up) const {
    if (kKind != kSilu) clamp(gate, up);
    const float slope = kKind == kGeneral ? fmaf(__fmul_rn(cubic, gate), gate, linear) : linear;
    const float exponent = __fmul_rn(gate, slope);
    float power, sigmoid;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.0f + power));
    if (kKind == kGeneral) up = fmaf(up, up_scale, up_offset);
    if (kKind == kSitu) gate = softly_capped(gate, 4.0f), up = softly_capped(up, 25.0f);
    return __fmul_rn(__fmul_rn(gate, sigmoid), up);
  }

  // Its relative error is 2^-11, near zero too, where a quotient of exponentials would cancel.
  DG_DEVICE static float softly_capped(float x, float cap) {
    float result;
    asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x * (1.0f / cap)));
    return __fmul_rn(result, cap);
  }
};

}  // namespace dg
