// Quantises a matrix both ways, where its rows are the tokens of several groups. In the transposed
// result no scale covers two groups, and the tokens behind the last end are zeros.
//
// Group g's scale for block b of the tokens lies in column b + g, which no other pair shares.
#pragma once

#include "quantize/both_ways.cuh"

namespace dg {

struct BothWaysByGroups : BothWays {
  static constexpr int kMostEntries = 1025;

  struct Groups {
    int ends[kMostEntries];
    alignas(16) float scales[kSide];  // of the columns, for one group
  };

  DG_DEVICE static Groups& groups() {
    __shared__ Groups shared;
    return shared;
  }

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& params, u32 cta) {
    const BothWaysParams& p = static_cast<const BothWaysParams&>(params);
    Shared& shared = memory();
    const Corner at(p, cta);
    Vector8 square[8];
    ptx::wait_for_preceding_kernel();
    load<kType, kAligned>(p, square, at);
    const auto [first, last] = find_groups(p, at.first_row);
    if (p.wants_straight) store_straight<kType, kAligned>(p, square, at);
#pragma unroll
    for (int j = 0; j < 8; ++j) at.cell_of(shared, j) = make_uint2(0, 0);
#pragma unroll 1
    for (int group = first; group <= last; ++group) {
      const int start = max(group ? groups().ends[group - 1] : 0, int(at.first_row));
      const int end = min(groups().ends[group], int(at.first_row) + kSide);
      const float scale = start < end ? take_group<kType>(p, square, at, start, end) : 1.0f;
      const int col = at.first_col + threadIdx.x, column = at.first_row / kSide + group;
      if (threadIdx.x < kSide && col < p.cols) {
        *reinterpret_cast<float*>(address_of(p.turned_scale, 4, 0, col, column)) = scale;
      }
    }
    store_turned(p, shared, at);
  }

  // The first and the last group whose scales this block writes. Between them, the blocks of a
  // tensor write every column.
  DG_DEVICE static int2 find_groups(const BothWaysParams& p, int first_row) {
    const Bounds ends = {p.ends, p.end_bytes, p.entries, int(p.rows), true, false};
    const int last = p.entries - 1;
    int ahead = 0, through = 0, is_bad = 0;
#pragma unroll 1
    for (int index = threadIdx.x; index - threadIdx.x < p.entries; index += kThreads) {
      BadEntry entry;
      const bool exists = index < p.entries, is_wrong = ends.is_bad(min(index, last), entry);
      if (exists) groups().ends[index] = entry.value;
      ahead += __syncthreads_count(exists && entry.value <= first_row);
      through += __syncthreads_count(exists && entry.value <= first_row + kSide);
      is_bad |= __syncthreads_or(is_wrong);
    }
    if (is_bad && !blockIdx.x && !threadIdx.x) ends.report(p.reporter);
    const bool is_last_block = first_row + kSide >= p.rows;
    return {first_row ? min(ahead, last) : 0, is_last_block ? last : min(through, last)};
  }

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void store_straight(const BothWaysParams& p, const Vector8 (&square)[8],
                                       const Corner& at) {
    float largest = 0.0f;  // lane i of the row's 16 takes row i % 8
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float of_row = largest_among<kLanes>(square[i].largest(0.0f));
      if (at.across % 8 == i) largest = of_row;
    }
    const float scale = scale_for(largest, p.pow2_scales);
    if (at.across < 8 && at.row + at.across < p.rows) {
      scale_at(p, 0, at.row + at.across, at.first_col) = scale;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float of_row = __shfl_sync(kAllLanes, scale, i, kLanes);
      square[i].store<kType, kAligned>(p, 0, at.row + i, at.col, of_row);
    }
  }

  // Stages the tokens from `start` up to `end`. The first kSide threads get their column's scale.
  template <FloatType kType>
  DG_DEVICE static float take_group(const BothWaysParams& p, const Vector8 (&square)[8],
                                    const Corner& at, int start, int end) {
    Shared& shared = memory();
    const int low = min(max(start - int(at.row), 0), 8), high = min(max(end - int(at.row), 0), 8);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      float largest = 0.0f;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (low <= i && i < high) largest = larger(largest, fabsf(square[i].values[j]));
      }
      largest = largest_among<2, kLanes>(largest);
      if (at.down % 2 == 0) shared.of_cols[at.down / 2][8 * at.across + j] = largest;
    }
    __syncthreads();
    float scale = 0.0f;
    if (threadIdx.x < kSide) {
#pragma unroll
      for (int w = 0; w < kWarps; ++w) scale = larger(scale, shared.of_cols[w][threadIdx.x]);
      groups().scales[threadIdx.x] = scale = scale_for(scale, p.pow2_scales);
    }
    __syncthreads();
    if (low >= high) return scale;
    const u64 own = ~0ull >> 8 * (8 - (high - low)) << 8 * low;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint2 words = turned_words<kType>(square, j, groups().scales[8 * at.across + j]);
      uint2& cell = at.cell_of(shared, j);
      cell = make_uint2(cell.x | words.x & u32(own), cell.y | words.y & u32(own >> 32));
    }
    return scale;
  }
};

}  // namespace dg
