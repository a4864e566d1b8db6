// What a gated kernel is told of its results.
#pragma once

#include "common/gate.cuh"
#include "gemm/params.cuh"
#include "gemm/tile.cuh"

namespace dg {

// `out` holds FP8 values, or 16-bit ones if the kernel does not promote. Mirrored
// in dg_aot/matmul/params.py.
struct Gating {
  Scales out_scale;
  Gate gate;
  int pow2_scales;
  FloatType result_type;  // of 16-bit values

  DG_DEVICE float& scale_at(const OutputTile& tile, int token) const {
    return *out_scale.at(tile.group, token, u32(tile.n) / (2 * kScaleBlock));
  }
};

constexpr float kTopInverse = 1.0f / top_scale(FloatType::kFp32);

}  // namespace dg
