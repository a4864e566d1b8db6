// Quantises a matrix along its rows and, transposed, along its columns, from one read.
//
// A CTA takes a block of 128 by 128, and each thread a square of 8 by 8.
#pragma once

#include "common/fault.cuh"
#include "quantize/forms.cuh"

namespace dg {

// Mirrored in dg_aot/ops/quantize/spec.py. The rows of `turned` are padded to 16 bytes.
struct BothWaysParams : QuantizeParams {
  Strided turned, turned_scale;
  const i64* index;  // null, or for each row that of `floats`; one that is out of range gives zeros
  i64 source_rows;
  int is_square;      // the whole block shares a scale
  int wants_straight;  // or else `fp8` and `scale` are not written
  const u8* ends;      // these four are for quantize/by_groups.cuh
  int end_bytes, entries;
  Reporter reporter;
};

struct BothWays {
  static constexpr int kSide = kScaleBlock, kLanes = kSide / 8;

  struct Shared {
    uint2 turned[kSide][kLanes];
    alignas(16) float of_cols[kWarps][kSide];  // maxima, and then in its first row the scales
    alignas(16) float of_rows[kSide];
  };

  DG_DEVICE static Shared& memory() {
    __shared__ Shared shared;
    return shared;
  }

  // Where a thread's square and its CTA's block start.
  struct Corner : ThreadOrigin<kSide, kSide, kLanes> {
    int down, across;  // the square's place in the block
    i64 first_row;
    int first_col;

    DG_DEVICE Corner(const QuantizeParams& p, u32 cta)
        : ThreadOrigin(p, cta), down(threadIdx.x / kLanes), across(threadIdx.x % kLanes) {
      first_row = row - down, first_col = col - 8 * across;
      row = first_row + 8 * down;
    }

    // Where it stages its square's column `j`.
    DG_DEVICE uint2& cell_of(Shared& shared, int j) const {
      return shared.turned[8 * across + j][down ^ 2 * (across % 8)];
    }
  };

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& params, u32 cta) {
    const BothWaysParams& p = static_cast<const BothWaysParams&>(params);
    Shared& shared = memory();
    const Corner at(p, cta);
    Vector8 square[8];
    ptx::wait_for_preceding_kernel();
    load<kType, kAligned>(p, square, at);
    find_scales(p, square, shared, at.down, at.across);
    write_scales(p, shared, at.group, at.first_row, at.first_col);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!p.wants_straight) break;
      const float scale = shared.of_rows[8 * at.down + i];
      square[i].store<kType, kAligned>(p, at.group, at.row + i, at.col, scale);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      at.cell_of(shared, j) = turned_words<kType>(square, j, shared.of_cols[0][8 * at.across + j]);
    }
    store_turned(p, shared, at);
  }

  template <FloatType kType>
  DG_DEVICE static uint2 turned_words(const Vector8 (&square)[8], int j, float scale) {
    float column[8];
    u32 words[2];
#pragma unroll
    for (int i = 0; i < 8; ++i) column[i] = square[i].values[j];
    to_fp8(kType, column, scale, words);
    return make_uint2(words[0], words[1]);
  }

  DG_DEVICE static void store_turned(const BothWaysParams& p, const Shared& shared,
                                     const Corner& at) {
    __syncthreads();
#pragma unroll
    for (int line = threadIdx.x / 8; line - threadIdx.x / 8 < kSide; line += kThreads / 8) {
      const int cell = threadIdx.x % 8;
      if (at.first_col + line >= p.cols || at.first_row + 16 * cell >= p.rows) continue;
      *reinterpret_cast<uint4*>(
          address_of(p.turned, 1, at.group, at.first_col + line, at.first_row + 16 * cell)) =
          reinterpret_cast<const uint4*>(shared.turned[line])[cell ^ line / 8 % 8];
    }
  }

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void load(const BothWaysParams& p, Vector8 (&square)[8], const Corner& at) {
    const i64 row = at.row;
    int sources[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const i64 source = row + i >= p.rows ? -1 : p.index ? p.index[row + i] : row + i;
      sources[i] = source < 0 || source >= p.source_rows ? -1 : source;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      square[i].read<kType, kAligned>(p, at.group, max(sources[i], 0), at.col, 0, p.source_rows);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (sources[i] < 0) square[i] = {};
    }
  }

  DG_DEVICE static void find_scales(const BothWaysParams& p, const Vector8 (&square)[8],
                                    Shared& shared, int down, int across) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float of_col = 0.0f;
#pragma unroll
      for (int k = 0; k < 8; ++k) of_col = larger(of_col, fabsf(square[k].values[i]));
      of_col = largest_among<2, kLanes>(of_col);
      if (down % 2 == 0) shared.of_cols[down / 2][8 * across + i] = of_col;
      const float of_row = largest_among<kLanes>(square[i].largest(0.0f));
      if (across == 0) shared.of_rows[8 * down + i] = of_row;
    }
    __syncthreads();
    // Half of the threads each take a row, and the others a column.
    const bool has_row = threadIdx.x < kSide;
    const int line = threadIdx.x % kSide;
    float largest = has_row ? shared.of_rows[line] : 0.0f;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      if (!has_row) largest = larger(largest, shared.of_cols[w][line]);
    }
    if (p.is_square) {
      const float4 four = reinterpret_cast<const float4*>(shared.of_rows)[ptx::lane()];
      largest = largest_in_warp(larger(larger(four.x, four.y), larger(four.z, four.w)));
      __syncthreads();
    }
    (has_row ? shared.of_rows : shared.of_cols[0])[line] = scale_for(largest, p.pow2_scales);
    __syncthreads();
  }

  DG_DEVICE static void write_scales(const BothWaysParams& p, const Shared& shared, i64 group,
                                     i64 first_row, int first_col) {
    const int line = threadIdx.x % kSide, shift = p.is_square ? 7 : 0;
    if (p.is_square && line) return;
    if (threadIdx.x < kSide) {
      if (!p.wants_straight || first_row + line >= p.rows) return;
      scale_at(p, group, first_row + line >> shift, first_col) = shared.of_rows[line];
    } else if (first_col + line < p.cols) {
      const int row = first_col + line >> shift;
      u8* const to = address_of(p.turned_scale, 4, group, row, first_row / kSide);
      *reinterpret_cast<float*>(to) = shared.of_cols[0][line];
    }
  }
};

}  // namespace dg
