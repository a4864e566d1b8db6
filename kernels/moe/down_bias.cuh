// The down projections' bias in the two launches. The first one's idle warps sum each token's
// weighted biases, and the second adds that to its results.
#pragma once

#include "moe/choices.cuh"
#include "ptx/launch.cuh"

namespace dg {

// Mirrored in dg_aot/ops/moe/params.py.
struct DownBias {
  const u8* data;  // [experts, cols]; null without one
  float* sums;     // [tokens, cols]
  int cols;
  FloatType type;

  // One warp of each CTA calls it. A lane takes eight columns of one token.
  DG_DEVICE void write_sums(const Choices& choices) const {
    const u32 per_token = cols / 8, size = size_of(type), step = 32 * gridDim.x;
#pragma unroll 1
    for (u32 i = 32 * blockIdx.x + ptx::lane(); i < choices.tokens * per_token; i += step) {
      const u32 token = i / per_token, col = i % per_token * 8;
      float total[8] = {};
#pragma unroll 1
      for (int choice = 0; choice < choices.top_k; ++choice) {
        const u32 expert = choices.expert_of(token, choice);
        if (expert >= choices.experts) continue;
        const float weight = choices.weight_of(token, choice);
        const u8* const first = data + (i64(expert) * cols + col) * size;
#pragma unroll
        for (int v = 0; v < 8; ++v) {
          total[v] = fmaf(weight, load_one(type, first + v * size), total[v]);
        }
      }
      store_eight(FloatType::kFp32, reinterpret_cast<u8*>(sums + 8ll * i), total);
    }
  }
};

}  // namespace dg
