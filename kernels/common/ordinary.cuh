// What the tuner runs ahead of each GEMM, in place of a model's norm or activation. Like those, it
// takes no part in dependent launch.
#pragma once

#include "common/types.cuh"

namespace dg {

struct OrdinaryParams {
  uint4* values;
};

// Each thread negates eight 16-bit floats.
extern "C" __global__ void dg_aot_ordinary(const OrdinaryParams p) {
  uint4& eight = p.values[blockIdx.x * blockDim.x + threadIdx.x];
  constexpr u32 kSigns = 0x80008000;
  eight = make_uint4(eight.x ^ kSigns, eight.y ^ kSigns, eight.z ^ kSigns, eight.w ^ kSigns);
}

}  // namespace dg
