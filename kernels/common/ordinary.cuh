// What the tuner runs ahead of each GEMM, in place of a model's norm or activation. Like those, it
// takes no part in dependent launch.
#pragma once

#include "common/types.cuh"

namespace dg {

// Each thread negates eight 16-bit floats.
extern "C" __global__ void dg_aot_ordinary(uint4* values) {
  uint4& eight = values[blockIdx.x * blockDim.x + threadIdx.x];
  constexpr u32 kSigns = 0x80008000;
  eight = make_uint4(eight.x ^ kSigns, eight.y ^ kSigns, eight.z ^ kSigns, eight.w ^ kSigns);
}

}  // namespace dg
