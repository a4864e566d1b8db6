// A gated activation. Mirrored in dg_aot/kernel/operands.py.
#pragma once

#include "common/fp8.cuh"

namespace dg {

// SiLU and the tanh form of GELU are both x / (1 + 2^(x (linear + cubic x^2))).
struct Gate {
  float linear, cubic;
  float limit;  // infinite without one

  DG_DEVICE bool has_limit() const { return limit <= 0x1.fffffep127f; }

  DG_DEVICE void clamp(float& gate, float& up) const {
    gate = lesser(gate, limit);
    up = larger(lesser(up, limit), -limit);
  }

  // The roundings are spelled out, so that every kernel gives the same bits.
  template <bool kHasCubic = true>
  DG_DEVICE float apply(float gate, float up) const {
    const float slope = kHasCubic ? fmaf(__fmul_rn(cubic, gate), gate, linear) : linear;
    const float exponent = __fmul_rn(gate, slope);
    float power, sigmoid;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.0f + power));
    return __fmul_rn(__fmul_rn(gate, sigmoid), up);
  }
};

}  // namespace dg
