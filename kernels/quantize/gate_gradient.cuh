// The backward pass of `share * gate(wide)`, for a mixture of experts. A warp takes a row.
#pragma once

#include "ptx/launch.cuh"
#include "quantize/params.cuh"

namespace dg {

// Mirrored in dg_aot/ops/quantize/spec.py. The matrices are contiguous BF16.
struct GateGradientParams {
  const u8 *wide, *of_gated;  // [rows, 2 cols] and [rows, cols]; the second still lacks the share
  const float* shares;
  const i64* count;  // rows from here on are not read, and give zeros
  u8 *of_wide, *shared_gated;
  float* of_shares;
  int rows, cols;
  Gate gate;
};

DG_DEVICE void write_gate_gradient(const GateGradientParams& p) {
  constexpr FloatType kType = FloatType::kBf16;
  constexpr float kLn2 = 0.69314718f;
  const i64 row = i64(blockIdx.x) * kWarps + threadIdx.x / 32;
  ptx::launch_dependents();
  ptx::wait_for_preceding_kernel();
  if (row >= p.rows) return;
  const bool counts = row < *p.count;
  const float share = counts ? p.shares[row] : 0.0f;
  float of_share = 0.0f;
#pragma unroll 1
  for (int col = 8 * ptx::lane(); col < p.cols; col += 8 * 32) {
    const i64 narrow = 2 * (row * p.cols + col), first = narrow + 2 * row * p.cols;
    float gates[8] = {}, ups[8] = {}, others[8] = {};
    if (counts) {
      load_eight(kType, p.wide + first, gates);
      load_eight(kType, p.wide + first + 2ll * p.cols, ups);
      load_eight(kType, p.of_gated + narrow, others);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float x = gates[i], up = ups[i];
      p.gate.clamp(x, up);
      const float cubic = p.gate.cubic * x * x, given = others[i] * share;
      const float sigmoid = __fdividef(1.0f, 1.0f + exp2f(x * (p.gate.linear + cubic)));
      const float active = x * sigmoid;
      const float slope = sigmoid - active * (1.0f - sigmoid) * kLn2 * (p.gate.linear + 3 * cubic);
      of_share = fmaf(others[i], active * up, of_share);
      gates[i] = slope * up * given * (x == gates[i]);
      ups[i] = active * given * (up == ups[i]);
      others[i] = active * up * share;
    }
    store_eight(kType, p.of_wide + first, gates);
    store_eight(kType, p.of_wide + first + 2ll * p.cols, ups);
    store_eight(kType, p.shared_gated + narrow, others);
  }
#pragma unroll
  for (int step = 16; step; step /= 2) of_share += __shfl_xor_sync(kAllLanes, of_share, step);
  if (ptx::lane() == 0) p.of_shares[row] = of_share;
}

}  // namespace dg
