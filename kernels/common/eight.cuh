// Eight neighbouring floats as they lie in memory.
#pragma once

#include "common/types.cuh"

namespace dg {

// Loading and widening are apart, so that loads under a condition are in flight together.
struct Eight {
  uint4 cells[2] = {};  // 16-bit types leave the second alone

  // The address is a multiple of 16. Without the condition the values stay zeros.
  DG_DEVICE void load_if(bool condition, FloatType type, const u8* address) {
    const uint4* const source = reinterpret_cast<const uint4*>(address);
    if (condition) cells[0] = source[0];
    if (condition && type == FloatType::kFp32) cells[1] = source[1];
  }

  DG_DEVICE void widen(FloatType type, float (&values)[8]) const {
    const u8* const own = reinterpret_cast<const u8*>(cells);
    if (type == FloatType::kBf16) {
      const u32 pairs[4] = {cells[0].x, cells[0].y, cells[0].z, cells[0].w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
      }
    } else if (type == FloatType::kFp16) {
      load_eight(FloatType::kFp16, own, values);
    } else {
      load_eight(FloatType::kFp32, own, values);
    }
  }

  DG_DEVICE void round_from(FloatType type, const float (&values)[8]) {
    store_eight(type, reinterpret_cast<u8*>(cells), values);
  }

  DG_DEVICE void store_if(bool condition, FloatType type, u8* address) const {
    uint4* const destination = reinterpret_cast<uint4*>(address);
    if (condition) destination[0] = cells[0];
    if (condition && type == FloatType::kFp32) destination[1] = cells[1];
  }
};

// Keeps the compiler from putting an address off until after the wait for the preceding kernel.
DG_DEVICE void compute_now(const void* address) { asm volatile("" ::"l"(address)); }

// Of kLanes neighbouring lanes, which all get the same bits.
template <int kLanes>
DG_DEVICE float sum_among(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

}  // namespace dg
