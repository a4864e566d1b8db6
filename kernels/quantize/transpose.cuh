// Transposes matrices of FP8 values, and fills each new row up to 16 bytes with zeros.
//
// A CTA takes a block of 128 by 128, and each thread a square of 8 by 8.
#pragma once

#include "quantize/both_ways.cuh"

namespace dg {

// Mirrored in dg_aot/ops/quantize/spec.py. `cols` and both strides are multiples of 16.
struct TransposeParams {
  const u8* data;
  u8* out;
  i64 group_stride, row_stride;
  int rows, cols;
};

// Takes four rows of four bytes, and leaves their columns.
DG_DEVICE void transpose_words(u32& a, u32& b, u32& c, u32& d) {
  const u32 ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const u32 cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  a = __byte_perm(ab_low, cd_low, 0x5410), b = __byte_perm(ab_low, cd_low, 0x7632);
  c = __byte_perm(ab_high, cd_high, 0x5410), d = __byte_perm(ab_high, cd_high, 0x7632);
}

DG_DEVICE void transpose(const TransposeParams& p) {
  constexpr int kSide = BothWays::kSide, kLanes = BothWays::kLanes;
  __shared__ alignas(16) uint2 turned[kSide][kLanes];
  const u32 blocks_across = (p.cols - 1) / kSide + 1, blocks_down = (p.rows - 1) / kSide + 1;
  const u32 band = blockIdx.x / blocks_across;
  const i64 group = band / blocks_down, first_row = i64(band % blocks_down) * kSide;
  const i64 first_col = i64(blockIdx.x % blocks_across) * kSide;
  const int down = threadIdx.x / kLanes, across = threadIdx.x % kLanes;
  const i64 row = first_row + 8 * down, col = first_col + 8 * across;
  const u8* const from = p.data + group * p.group_stride + row * p.row_stride + col;
  ptx::launch_dependents();
  ptx::wait_for_preceding_kernel();

  uint2 square[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const bool exists = row + i < p.rows && col < p.cols;
    square[i] = exists ? *reinterpret_cast<const uint2*>(from + i * p.row_stride) : uint2{};
  }
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    transpose_words(square[i].x, square[i + 1].x, square[i + 2].x, square[i + 3].x);
    transpose_words(square[i].y, square[i + 1].y, square[i + 2].y, square[i + 3].y);
  }
  const int swizzled = down ^ 2 * (across % 8);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    turned[8 * across + j][swizzled] = make_uint2(square[j].x, square[4 + j].x);
    turned[8 * across + 4 + j][swizzled] = make_uint2(square[j].y, square[4 + j].y);
  }
  __syncthreads();

  const i64 padded_rows = (i64(p.rows) + 15) / 16 * 16;
  const int cell = threadIdx.x % 8;
#pragma unroll
  for (int first_line = 0; first_line < kSide; first_line += kThreads / 8) {
    const int line = first_line + threadIdx.x / 8;
    if (first_col + line >= p.cols || first_row + 16 * cell >= p.rows) continue;
    u8* const to = p.out + (group * p.cols + first_col + line) * padded_rows + first_row;
    reinterpret_cast<uint4*>(to)[cell] =
        reinterpret_cast<const uint4*>(turned[line])[cell ^ line / 8 % 8];
  }
}

}  // namespace dg
