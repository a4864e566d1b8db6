// What one launch computes. Mirrored by `GemmParams` in dg_aot/matmul/params.py.
#pragma once

#include "common/fault.cuh"
#include "ptx/copy.cuh"

namespace dg {

// See gemm/row_layouts.cuh.
enum class RowLayout : int { kBatched, kMasked, kGrouped, kContiguous };

// Strides count scales.
struct Scales {
  float* data;
  i64 group_stride, row_stride, col_stride;  // a column is a block of K

  DG_DEVICE float* at(int group, int row, int block) const {
    return data + group * group_stride + row * row_stride + block * col_stride;
  }
};

// TMA is several times slower on a row outside the tensor than on one inside. So the last rows of
// an operand come in a shorter box, which needs a map of its own. A map that no tile uses is blank.
struct OperandMaps {
  ptx::TensorMap full_box, short_box;
};

// Weights that are packed for the kernel. A slab is all rows' part of some values of K.
struct PackedWeights {
  const u8* data;
  i64 group_bytes;
  u32 slab_bytes, last_slab, unit_bytes;
};

// A launch finds the constant cache cold, and each miss delays the first load. So what any warp
// reads until then comes first, and fills one line of 64 bytes.
struct GemmParams {
  const u8* routing;
  RowLayout layout;
  u32 first_subtile;  // the first work index that takes a subtile; ragged layouts find their own
  int groups, m, n, k_blocks;
  int clusters;
  int band;             // rows of cluster tiles that are walked together, for reuse in L2
  u32 band_inverse;     // 2^20 / band, rounded up
  u32 direct_work;      // the first wave's whole tiles that lie in a batched GEMM's first band
  int short_rows;       // the height of `a_maps.short_box`
  u16 early_blocks;     // blocks of constant weights to load while the preceding kernel runs
  u16 prefetch_blocks;  // or else, blocks of weights to bring into L2 meanwhile
  u8 routing_bytes;     // 4 or 8 for each entry
  u8 weights_are_read_once;
  u8 a_scale_is_packed;  // tokens' scales lie side by side, and each block's start on 16 bytes
  u8 keep_pace;          // a warpgroup with no token multiplies too, so that its CTA is no faster
  ptx::Axes a_axes, b_axes;
  u8 has_bounds;   // `routing` holds a caller's counts or ends, which the math warps check
  u8 has_gate;     // or else a gated kernel takes the same rows of `b` for both of its halves
  const u8* bias;  // null without one
  Scales a_scale, b_scale;
  u8* out;
  i64 out_group_bytes, out_row_bytes;
  FloatType out_type, bias_type;
  int accumulate;
  int out_aligned;    // every row of `out` starts on 16 bytes
  int out_is_packed;  // and is made of whole 16-byte cells of 16-bit values, not added to;
                      // only then is `out_map` valid
  int scale_cols;     // these four are for the narrow scaling
  u8 a_scale_is_e8m0, b_scale_is_e8m0;
  u8 b_scale_is_packed;  // E8M0, in rows of whole and aligned words
  u8 has_first_bound;    // the entry ahead of `routing` is the first group's start
  u8 clears_unowned;     // rows of `out` that belong to no group become zeros
  u8 a_slice_shift;      // 2 where the narrow scaling has tokens with 128-wide scales, and else 0
  u8 routing_is_ready;   // it was written before the preceding kernel began its work
  ptx::Axes out_axes;
  Reporter reporter;     // for bad routing
  i64 bias_group_bytes;
  PackedWeights packed;
  OperandMaps a_maps, b_maps;
  ptx::TensorMap out_map;

  DG_DEVICE int routing_at(u32 index) const {
    return load_index(routing, routing_bytes, index);
  }

  // The routing, where it holds each group's count or end.
  DG_DEVICE Bounds bounds(int limit) const {
    const bool are_ends = layout != RowLayout::kMasked;
    const u8* const first = routing - has_first_bound * routing_bytes;
    return {first, routing_bytes, groups + has_first_bound, limit, are_ends, bool(has_first_bound)};
  }
};

// For a loader that reads the tokens without TMA. Their rows are aligned to 16 bytes.
struct TokenSource {
  const u8* data;
  int row_bytes, k;
  FloatType type;  // of floats that are still to be quantised
  int pow2_scales;
};

}  // namespace dg
