// What one launch converts, and where a thread's values lie.
#pragma once

#include "common/gate.cuh"

namespace dg {

// Mirrored by `QuantizeParams` in dg_aot/ops/quantize/spec.py. Strides count elements.
struct Strided {
  u8* data;
  i64 group_stride, row_stride, col_stride;
};

// Rows of the next kernel's weights, which the CTAs from `first_cta` on bring into L2. 0 is none.
struct Prefetch {
  const u8* data;
  i64 stride;
  u32 first_cta, rows, row_bytes;
};

struct QuantizeParams {
  Strided floats, fp8, scale;  // the floats, the FP8 values, and their scales
  i64 rows;
  int cols;
  FloatType type;
  int aligned;  // 8 values can move in one access, in `floats` and in `fp8`
  // For scales that are read: the logarithms of a block's sides, and their type.
  u8 row_shift, col_shift;
  u16 scales_are_e8m0;
  int pow2_scales;
  Gate gate;
  FloatType result_type;  // where `fp8` holds 16-bit floats, which the gate alone writes
  Prefetch weights;
  // For whole rows. A group's CTAs are `row_step` many, and each takes every such row.
  const int* row_count;  // null, or for each group the first row that is left alone
  u32 count_stride, row_step;
  float* row_scales;  // null, or where widening leaves a scale for each row, with no gaps
};

constexpr int kThreads = 256, kWarps = kThreads / 32, kPassRows = 32;

// Where a thread starts, when each CTA covers kRows by kCols of one group.
template <int kRows, int kCols, int kLanes = 8>
struct ThreadOrigin {
  i64 group, row;
  int col;

  DG_DEVICE ThreadOrigin(const QuantizeParams& p, u32 cta) {
    const u32 across = ceil_div(p.cols, kCols), down = (p.rows + kRows - 1) / kRows;
    const u32 line = cta / across;
    group = line / down;
    row = i64(line % down) * kRows + threadIdx.x / kLanes;
    col = cta % across * kCols + threadIdx.x % kLanes * 8;
  }
};

DG_DEVICE u8* address_of(const Strided& s, int bytes, i64 group, i64 row, int col) {
  return s.data + (group * s.group_stride + row * s.row_stride + col * s.col_stride) * bytes;
}

// Where a scale is written.
template <int kWidth = kScaleBlock>
DG_DEVICE float& scale_at(const QuantizeParams& p, i64 group, i64 row_block, int col) {
  return *reinterpret_cast<float*>(address_of(p.scale, 4, group, row_block, col / kWidth));
}

DG_DEVICE float load_scale(const Strided& s, bool is_e8m0, i64 group, i64 row, int col) {
  if (is_e8m0) return widen_e8m0(*address_of(s, 1, group, row, col));
  return *reinterpret_cast<const float*>(address_of(s, 4, group, row, col));
}

// The given scale of one value.
DG_DEVICE float scale_of(const QuantizeParams& p, i64 group, i64 row, int col) {
  return load_scale(p.scale, p.scales_are_e8m0, group, row >> p.row_shift, col >> p.col_shift);
}

}  // namespace dg
