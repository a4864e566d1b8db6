// Copies each quantised token to its pairs' rows, for the recipes whose GEMM does not gather.
#pragma once

#include "ptx/launch.cuh"
#include "quantize/params.cuh"

namespace dg {

// Mirrored in dg_aot/ops/moe/params.py. Rows of values are aligned to 16 bytes.
struct SpreadParams {
  Strided tokens, token_scales, rows, row_scales;
  const int* row_of_pair;
  int pairs, top_k, cols, scale_cols;
};

// A warp takes one pair.
DG_DEVICE void spread_tokens(const SpreadParams& p) {
  const u32 pair = blockIdx.x * kWarps + threadIdx.x / 32, token = pair / p.top_k;
  ptx::wait_for_preceding_kernel();
  const int row = pair < p.pairs ? p.row_of_pair[pair] : -1;
  if (row < 0) return;
  const uint4* from = reinterpret_cast<uint4*>(address_of(p.tokens, 1, 0, token, 0));
  uint4* to = reinterpret_cast<uint4*>(address_of(p.rows, 1, 0, row, 0));
  const int cells = p.cols / 16;
#pragma unroll 1
  for (int first = ptx::lane(); first < cells; first += 4 * 32) {
    uint4 values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = from[min(first + 32 * i, cells - 1)];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + 32 * i < cells) to[first + 32 * i] = values[i];
    }
  }
#pragma unroll 2
  for (int col = ptx::lane(); col < p.scale_cols; col += 32) {
    *reinterpret_cast<float*>(address_of(p.row_scales, 4, 0, row, col)) =
        load_scale(p.token_scales, false, 0, token, col);
  }
}

}  // namespace dg
