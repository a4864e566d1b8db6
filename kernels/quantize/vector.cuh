// A thread's unit of work.
#pragma once

#include "common/fp8.cuh"
#include "quantize/params.cuh"

namespace dg {

// Eight neighbouring values of a row. Those outside the tensor are zeros.
struct Vector8 {
  float values[8] = {};

  // When gated, each row of `floats` holds `cols` gates and then as many values, unless the
  // activation has no gate.
  template <FloatType kType, bool kAligned, bool kGated = false>
  DG_DEVICE void load(const QuantizeParams& p, i64 group, i64 row, int col) {
    read<kType, kAligned>(p, group, row, col, 0, p.rows);
    if constexpr (kGated) {
      Vector8 up;
      up.read<kType, kAligned>(p, group, row, col, p.gate.has_gate * p.cols, p.rows);
      if (__builtin_expect(p.gate.kind == Gate::kSitu, false)) {
#pragma unroll
        for (int i = 0; i < 8; ++i) p.gate.apply_situ(values[i], up.values[i]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = p.gate.apply(values[i], up.values[i]);
    }
  }

  template <FloatType kType, bool kAligned>
  DG_DEVICE void read(const QuantizeParams& p, i64 group, i64 row, int col, int shift, i64 rows) {
    if constexpr (kAligned) {
      // Reading a neighbour in place of a missing vector keeps the loads free of branches, and so
      // in flight together. Its values lie in the same block, or in one that is not stored.
      const i64 last_row = min(row, rows - 1);
      const int last_col = min(col, p.cols - 8) + shift;
      load_eight(kType, address_of(p.floats, size_of(kType), group, last_row, last_col), values);
    } else {
      // Shifting the values along keeps them in registers, in a loop that needs few others.
#pragma unroll 1
      for (int next = col; next < col + 8; ++next) {
#pragma unroll
        for (int i = 0; i < 7; ++i) values[i] = values[i + 1];
        const u8* address = address_of(p.floats, size_of(kType), group, row, next + shift);
        values[7] = row < rows && next < p.cols ? load_one(kType, address) : 0.0f;
      }
    }
  }

  DG_DEVICE float largest(float so_far) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) so_far = larger(so_far, fabsf(values[i]));
    return so_far;
  }

  DG_DEVICE void clamp(float limit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = larger(lesser(values[i], limit), -limit);
  }

  template <FloatType kType, bool kAligned, bool kGated = false>
  DG_DEVICE void store(const QuantizeParams& p, i64 group, i64 row, int col, float scale) const {
    if (row >= p.rows || col >= p.cols) return;
    u32 words[2];
    to_fp8<!kGated>(kGated ? FloatType::kFp32 : kType, values, scale, words);
    u8* address = address_of(p.fp8, 1, group, row, col);
    if (kAligned) {
      *reinterpret_cast<uint2*>(address) = make_uint2(words[0], words[1]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (col + i < p.cols) address[i] = u8(words[i / 4] >> (i % 4 * 8));
      }
    }
  }
};

}  // namespace dg
