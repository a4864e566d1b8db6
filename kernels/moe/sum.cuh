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

// A warp takes 512 columns of one token, and a lane twice eight of those. Each lane looks one
// choice up, and the warp then visits only those that are this rank's.
template <FloatType kType>
DG_DEVICE void sum_rows(const SumParams& p) {
  constexpr FloatType kRowType = kType == FloatType::kFp16 ? FloatType::kBf16 : kType;
  constexpr int kCells = kType == FloatType::kFp32 ? 2 : 1, kAtOnce = 4 / kCells;
  constexpr int kParts = 2, kPartCols = 8 * 32, kWarpCols = kParts * kPartCols;
  const u32 warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const u32 per_token = (u32(p.cols) + kWarpCols - 1) / kWarpCols, token = warp / per_token;
  const int col = warp % per_token * kWarpCols + 8 * ptx::lane(), top_k = p.choices.top_k;
  float totals[kParts][8] = {};
  ptx::wait_for_preceding_kernel();
  if (token >= p.choices.tokens) return;
#pragma unroll 1
  for (int first = 0; first < top_k; first += 32) {
    const int choice = min(first + ptx::lane(), top_k - 1);
    const int own_row = p.row_of_pair[token * top_k + choice];
    const float own_weight = p.choices.weight_of(token, choice);
#pragma unroll 1
    for (u32 rest = __ballot_sync(kAllLanes, own_row >= 0 && choice == first + ptx::lane()); rest;) {
      uint4 cells[kAtOnce][kParts][kCells] = {};
      // Widening comes later, so that the loads are in flight together.
      u32 ahead = rest;
#pragma unroll
      for (int i = 0; i < kAtOnce && ahead; ++i, ahead &= ahead - 1) {
        const i64 row = __shfl_sync(kAllLanes, own_row, __ffs(ahead) - 1);
#pragma unroll
        for (int c = 0; c < kParts * kCells; ++c) {
          const int at = col + c / kCells * kPartCols;
          const u8* const source = p.rows + (row * p.cols + at) * size_of(kRowType);
          if (at >= p.cols) continue;
          cells[i][c / kCells][c % kCells] = reinterpret_cast<const uint4*>(source)[c % kCells];
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce && rest; ++i, rest &= rest - 1) {
        const float weight = __shfl_sync(kAllLanes, own_weight, __ffs(rest) - 1);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          float values[8];
          load_eight(kRowType, reinterpret_cast<const u8*>(cells[i][part]), values);
#pragma unroll
          for (int v = 0; v < 8; ++v) totals[part][v] = fmaf(weight, values[v], totals[part][v]);
        }
      }
    }
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const int at = col + part * kPartCols;
    u8* const address = p.out + token * p.out_row_bytes + i64(at) * size_of(kType);
    if (at >= p.cols) break;
    if (p.out_aligned) {
      store_eight(kType, address, totals[part]);
    } else {
#pragma unroll
      for (int v = 0; v < 8; ++v) store_one(kType, address + v * size_of(kType), totals[part][v]);
    }
  }
}

}  // namespace dg
