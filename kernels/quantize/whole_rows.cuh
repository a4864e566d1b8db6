// The loop of the conversions that find one scale for each row.
#pragma once

#include "common/fp8.cuh"
#include "ptx/launch.cuh"
#include "quantize/params.cuh"

namespace dg {

// A CTA, of any number of warps, takes one row at a time, since CTAs start too slowly to have one
// for each short row. A thread holds `kHeld` vectors of 8 values, as `Conversion` in
// ops/quantize/spec.py knows. The rest of a longer row is read twice.
template <class Vector>
DG_DEVICE void convert_rows(const QuantizeParams& p, u32 cta) {
  constexpr int kHeld = Vector::kHeld;
  __shared__ float warp_largest[2][32];  // rows take turns, so that one barrier for each is enough
  const u32 group = cta / p.row_step, step = 8 * blockDim.x;
  ptx::wait_for_preceding_kernel();
  u32 rows = p.rows;
  if (p.row_count) rows = min(rows, u32(p.row_count[group * p.count_stride]));
#pragma unroll 1
  for (u32 row = cta % p.row_step, turn = 0; row < rows; row += p.row_step, turn ^= 1) {
    const u32 thread = ptx::fresh_thread(), first = 8 * thread, lane = thread % 32;
    if (row + p.row_step < rows) Vector::prefetch(p, group, row + p.row_step, thread);
    Vector held[kHeld], other;
    float largest = 0.0f;
#pragma unroll 1
    for (u32 col = first + kHeld * step; col < p.cols; col += step) {
      other.load(p, group, row, col);
      largest = other.largest(largest);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i].load(p, group, row, first + i * step);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) largest = held[i].largest(largest);
    largest = largest_in_warp(largest);
    if (lane == 0) warp_largest[turn][thread / 32] = largest;
    __syncthreads();
    largest = largest_in_warp(lane < blockDim.x / 32 ? warp_largest[turn][lane] : 0.0f);
    const float scale = Vector::row_scale(p, largest);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i].store(p, group, row, first + i * step, scale);
#pragma unroll 1
    for (u32 col = first + kHeld * step; col < p.cols; col += step) {
      other.load(p, group, row, col);
      other.store(p, group, row, col, scale);
    }
    if (ptx::fresh_thread() == 0) Vector::store_scale(p, group, row, scale);
  }
}

}  // namespace dg
