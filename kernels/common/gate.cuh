// A gated activation. Mirrored in dg_aot/kernel/operands.py.
#pragma once

#include "common/fp8.cuh"

namespace dg {

// Each is gate / (1 + 2^(gate (linear + cubic gate^2))) * (up_scale up + up_offset), of a
// clamped gate and up. A squared ReLU has one value in both roles.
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

  // The roundings are spelled out, so that every kernel gives the same bits, and so that the
  // general way gives those of kIsSilu.
  template <bool kIsSilu = false>
  DG_DEVICE float apply(float gate, float up) const {
    if (!kIsSilu) clamp(gate, up), up = fmaf(up, up_scale, up_offset);
    const float slope = kIsSilu ? linear : fmaf(__fmul_rn(cubic, gate), gate, linear);
    return __fmul_rn(__fmul_rn(gate, sigmoid(gate, slope)), up);
  }

  // For kSitu this comes first, and leaves `apply` only the product.
  DG_DEVICE void apply_situ(float& gate, float& up) const {
    constexpr float kLog2E = 1.44269504f;
    clamp(gate, up);
    gate = __fmul_rn(softly_capped(gate, 4.0f), sigmoid(gate, -kLog2E));
    up = softly_capped(up, 25.0f);
  }

 private:
  DG_DEVICE static float sigmoid(float x, float slope) {
    float power, result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(__fmul_rn(x, slope)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
    return result;
  }

  // Its relative error is 2^-11, near zero too, where a quotient of exponentials would cancel.
  DG_DEVICE static float softly_capped(float x, float cap) {
    float result;
    asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x * (1.0f / cap)));
    return __fmul_rn(result, cap);
  }
};

}  // namespace dg
