// The shared experts' columns of the results, which follow the chosen experts'.
#pragma once

#include "ptx/copy.cuh"
#include "route/choose.cuh"

namespace dg {

constexpr int kGateTurn = 32 * 8;  // the values that a warp loads at once

// Each lane sums its own values in their order, so kDepth, the loads in flight, changes no bit.
template <int kDepth>
DG_DEVICE float gate_logit(const RouteParams& p, int token) {
  float sum = 0.0f;
#pragma unroll 1
  for (int first = 8 * ptx::lane(); first < p.k; first += kDepth * kGateTurn) {
    Eight of_token[kDepth], of_gate[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int col = first + i * kGateTurn;
      of_token[i].load_if(col < p.k, p.x.type, p.x.at(token, col));
      of_gate[i].load_if(col < p.k, p.shared_gate.type, p.shared_gate.at(0, col));
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      float values[8], factors[8];
      of_token[i].widen(p.x.type, values), of_gate[i].widen(p.shared_gate.type, factors);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum = fmaf(values[j], factors[j], sum);
    }
  }
  sum = sum_among<32>(sum);
  sum = fmaf(sum, 0.0f, sum);  // an infinite product is an overflow or bad input
  return p.logit_type == FloatType::kFp32 ? sum : round_to(p.logit_type, sum);
}

// For the CTAs from `first_shared_cta` on. A warp takes a token, and a lane a shared expert.
template <int kCtaWarps, int kDepth>
DG_DEVICE void append_shared_experts(const RouteParams& p) {
  const int token = (blockIdx.x - p.first_shared_cta) * kCtaWarps + ptx::uniform(threadIdx.x / 32);
  if (token >= p.tokens) return;
  const bool has_gate = p.shared_gate.data;
#pragma unroll 1
  for (int col = 8 * ptx::lane(); has_gate && !token && col < p.k; col += kGateTurn) {
    ptx::prefetch_line(p.shared_gate.at(0, col));
  }
  ptx::wait_for_preceding_kernel();
  const bool is_padding = p.is_padding(token);
  const float weight = has_gate ? sigmoid_score(gate_logit<kDepth>(p, token)) : 1.0f;
  if (const int column = p.top_k + ptx::lane(); column < p.columns) {
    p.index[i64(token) * p.columns + column] = is_padding ? -1 : p.experts + ptx::lane();
    p.weights[i64(token) * p.columns + column] = is_padding ? 0.0f : weight;
  }
}

}  // namespace dg
