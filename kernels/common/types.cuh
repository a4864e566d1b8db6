// Scalar types, and conversions between FP32 and the types that tensors hold.
#pragma once

#define DG_DEVICE __device__ __forceinline__

namespace dg {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The side of a scale's block, in the default recipe and in the narrow ones.
constexpr int kScaleBlock = 128, kNarrowBlock = 32;
constexpr u32 kAllLanes = 0xffffffffu;

struct Nothing {};

// Numbered as `FloatType` in dg_aot/kernel/operands.py.
enum class FloatType : int { kBf16, kFp16, kFp32 };

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

DG_DEVICE int size_of(FloatType type) { return type == FloatType::kFp32 ? 4 : 2; }

// Rounds two values to a 16-bit type. `low` goes to the lower address.
DG_DEVICE u32 pack_pair(FloatType type, float low, float high) {
  u32 pair;
  if (type == FloatType::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

DG_DEVICE float widen(FloatType type, u16 bits) {
  if (type == FloatType::kBf16) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// To the precision of a 16-bit type.
DG_DEVICE float round_to(FloatType type, float value) {
  if (type == FloatType::kBf16) return __uint_as_float(pack_pair(type, 0.0f, value));
  return widen(type, u16(pack_pair(type, value, 0.0f)));
}

DG_DEVICE float load_one(FloatType type, const u8* address) {
  if (type == FloatType::kFp32) return *reinterpret_cast<const float*>(address);
  return widen(type, *reinterpret_cast<const u16*>(address));
}

DG_DEVICE void store_one(FloatType type, u8* address, float value) {
  if (type == FloatType::kFp32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    *reinterpret_cast<u16*>(address) = u16(pack_pair(type, value, 0.0f));
  }
}

// An integer of 4 or 8 bytes; the latter saturates. With no branch, several are in flight together.
DG_DEVICE int load_index(const u8* data, int bytes, u64 index) {
  const int* const entry = reinterpret_cast<const int*>(data + index * bytes);
  const bool is_wide = bytes == 8;
  const int low = entry[0], high = entry[is_wide];
  return is_wide && high != low >> 31 ? (high >> 31) ^ 0x7fffffff : low;
}

// Eight neighbouring values, moved in 16-byte accesses. The address must be aligned for them.
DG_DEVICE void load_eight(FloatType type, const u8* address, float (&values)[8]) {
  const uint4 first = *reinterpret_cast<const uint4*>(address);
  const u32 words[4] = {first.x, first.y, first.z, first.w};
  if (type == FloatType::kFp32) {
    const float4 second = *reinterpret_cast<const float4*>(address + 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = __uint_as_float(words[i]);
    values[4] = second.x, values[5] = second.y, values[6] = second.z, values[7] = second.w;
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = widen(type, u16(words[i / 2] >> (i % 2 * 16)));
  }
}

DG_DEVICE void store_eight(FloatType type, u8* address, const float (&v)[8]) {
  if (type == FloatType::kFp32) {
    *reinterpret_cast<float4*>(address) = make_float4(v[0], v[1], v[2], v[3]);
    *reinterpret_cast<float4*>(address + 16) = make_float4(v[4], v[5], v[6], v[7]);
  } else {
    *reinterpret_cast<uint4*>(address) =
        make_uint4(pack_pair(type, v[0], v[1]), pack_pair(type, v[2], v[3]),
                   pack_pair(type, v[4], v[5]), pack_pair(type, v[6], v[7]));
  }
}

}  // namespace dg
