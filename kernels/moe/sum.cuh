// The weighted sum of each token's rows, in FP32 and in the order of its choices.
#pragma once

#include "moe/choices.cuh"
#include "ptx/launch.cuh"

namespace dg {

// Mirrored in dg_aot/ops/moe/params.py.
struct SumParams {
  Choices choices;
  const int* row_of_pair;
  const u8* rows;  // dense; FP32 if `out` is, and else BF16, which has the range that FP16 lacks
  u8* out;
  i64 out_row_bytes;
  int cols;
  FloatType type;
  int out_aligned;  // every row of `out` starts on 16 bytes
};

// A thread takes eight columns of one token.
template <FloatType kType>
DG_DEVICE void sum_rows(const SumParams& p) {
  constexpr FloatType kRowType = kType == FloatType::kFp16 ? FloatType::kBf16 : kType;
  constexpr int kCells = kType == FloatType::kFp32 ? 2 : 1, kAtOnce = 4 / kCells;
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, per_token = p.cols / 8;
  const u32 token = thread / per_token, col = thread % per_token * 8;
  const int top_k = p.choices.top_k;
  float total[8] = {};
  ptx::wait_for_preceding_kernel();
  if (token >= p.choices.tokens) return;
#pragma unroll 2
  for (int first = 0; first < top_k; first += kAtOnce) {
    int rows[kAtOnce];
    float weights[kAtOnce];
    uint4 cells[kAtOnce][kCells] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int choice = min(first + i, top_k - 1);
      const int row = p.row_of_pair[token * top_k + choice];
      rows[i] = first + i < top_k ? row : -1;
      weights[i] = p.choices.weight_of(token, choice);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      // Widening comes later, so that the loads are in flight together.
      const u8* const source = p.rows + (i64(rows[i]) * p.cols + col) * size_of(kRowType);
#pragma unroll
      for (int c = 0; c < kCells; ++c) {
        if (rows[i] >= 0) cells[i][c] = reinterpret_cast<const uint4*>(source)[c];
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (rows[i] < 0) continue;
      float values[8];
      load_eight(kRowType, reinterpret_cast<const u8*>(cells[i]), values);
#pragma unroll
      for (int v = 0; v < 8; ++v) total[v] = fmaf(weights[i], values[v], total[v]);
    }
  }
  u8* const address = p.out + token * p.out_row_bytes + i64(col) * size_of(kType);
  if (p.out_aligned) return store_eight(kType, address, total);
#pragma unroll
  for (int v = 0; v < 8; ++v) store_one(kType, address + v * size_of(kType), total[v]);
}

}  // namespace dg
