// Data movement: TMA, small asynchronous copies, prefetches and matrix stores.
#pragma once

#include "ptx/barrier.cuh"

namespace dg::ptx {

// The driver's CUtensorMap. Ours have three dimensions, of which the first is the column.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The order of a map's other two, since its strides must rise. See dg_aot/cuda/tensor_map.py.
enum class Axes : u8 { kRowsFirst, kGroupsFirst, kOneGroup };

// A box's coordinates in those two dimensions.
DG_DEVICE int2 place(Axes axes, int row, int group) {
  if (axes == Axes::kGroupsFirst) return make_int2(group, row);
  return make_int2(row, axes == Axes::kOneGroup ? 0 : group);
}

DG_DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DG_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DG_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The address and the size are multiples of 16.
DG_DEVICE void prefetch_bytes(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

DG_DEVICE void prefetch_box(const TensorMap& map, int column, int2 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(column), "r"(at.x), "r"(at.y));
}

#define DG_LOAD_BOX(suffix, operands)                                                       \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" \
               suffix " [%0], [%1, {%2, %3, %4}], [%5]" operands ";"                        \
               ::"r"(destination), "l"(&map), "r"(column), "r"(at.x),                       \
               "r"(at.y), "r"(barrier.address()), "h"(ranks), "l"(evict_first_policy())     \
               : "memory")

// With `kMulticast`, the box and the barrier's byte count reach every CTA in `ranks`.
//
// The GPU merges requests of neighbouring SMs for one line, which nearly halves the traffic from
// L2, but not requests that carry a cache policy. So only data that is read once gets one.
template <bool kMulticast, bool kReadOnce>
DG_DEVICE void load_box(u32 destination, Barrier& barrier, const TensorMap& map, int column,
                        int2 at, u16 ranks) {
  if (kMulticast && kReadOnce) {
    DG_LOAD_BOX(".multicast::cluster.L2::cache_hint", ", %6, %7");
  } else if (kMulticast) {
    DG_LOAD_BOX(".multicast::cluster", ", %6");
  } else if (kReadOnce) {
    DG_LOAD_BOX(".L2::cache_hint", ", %7");
  } else {
    DG_LOAD_BOX("", "");
  }
}

// A run of memory, whose address and size are multiples of 16.
template <bool kReadOnce>
DG_DEVICE void load_bytes(u32 destination, Barrier& barrier, const u8* source, u32 bytes) {
  if constexpr (kReadOnce) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(destination), "l"(source), "r"(bytes),
                 "r"(barrier.address()), "l"(evict_first_policy())
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(destination), "l"(source), "r"(bytes),
                 "r"(barrier.address())
                 : "memory");
  }
}

DG_DEVICE void store_box(const TensorMap& map, const void* source, int column, int2 at) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map),
      "r"(shared_address(source)), "r"(column), "r"(at.x), "r"(at.y)
      : "memory");
}

// The map's type of value says how it adds.
DG_DEVICE void add_box(const TensorMap& map, const void* source, int column, int2 at) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group"
               " [%0, {%2, %3, %4}], [%1];" ::"l"(&map),
               "r"(shared_address(source)), "r"(column), "r"(at.x), "r"(at.y)
               : "memory");
}

DG_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last `kPending` groups of stores have read their shared memory.
template <int kPending>
DG_DEVICE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// TMA and wgmma see ordinary writes to shared memory only after the writer has passed this fence.
DG_DEVICE void fence_for_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DG_DEVICE void copy_word(float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

// Without the condition it reads nothing, and writes a zero.
DG_DEVICE void copy_word_if(bool condition, float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(condition ? 4 : 0)
               : "memory");
}

// Both addresses are multiples of 8.
DG_DEVICE void copy_two_words(float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

// Both addresses are multiples of 16.
DG_DEVICE void copy_four_words(float* shared, const float* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

// In one instruction. Without the `asm` the compiler widens the factors ahead of a loop.
DG_DEVICE const u8* row_address(const void* first, u32 row, u32 row_bytes) {
  u64 offset;
  asm volatile("mul.wide.u32 %0, %1, %2;" : "=l"(offset) : "r"(row), "r"(row_bytes));
  return static_cast<const u8*>(first) + offset;
}

// Copies 16 bytes, or with `bytes` at 0 reads nothing and writes zeros.
DG_DEVICE void copy_cell(u32 shared, const u8* global, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(bytes)
               : "memory");
}

DG_DEVICE uint4 read_shared_cell(u32 address) {
  return *reinterpret_cast<const uint4*>(__cvta_shared_to_generic(address));
}

DG_DEVICE u32 read_shared_word(u32 address) {
  return *reinterpret_cast<const u32*>(__cvta_shared_to_generic(address));
}

DG_DEVICE uint2 read_shared_pair(u32 address) {
  return *reinterpret_cast<const uint2*>(__cvta_shared_to_generic(address));
}

// The bits of `ones` where `mask` has ones, and else those of `zeros`, in one instruction.
DG_DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(bits) : "r"(ones), "r"(mask), "r"(zeros));
  return bits;
}

// `__byte_perm` masks its selector again. Here each of the low four nibbles must be below 8.
DG_DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

DG_DEVICE void wait_words() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Writes to a peer CTA, and counts the bytes on that CTA's barrier.
DG_DEVICE void send_to_peer(u32 destination, u32 barrier, float4 v) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(destination),
      "r"(barrier), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
}

DG_DEVICE void send_to_peer(u32 destination, u32 barrier, float2 v) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];" ::
          "r"(destination),
      "r"(barrier), "f"(v.x), "f"(v.y)
      : "memory");
}

// Stores four 8x8 matrices of 16-bit values. Lane i names the place of row i % 8 of matrix i / 8.
template <bool kTranspose>
DG_DEVICE void store_matrices(void* row, const u32 (&m)[4]) {
  const u32 row_address = shared_address(row);
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     row_address),
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  } else {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
        "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
        : "memory");
  }
}

}  // namespace dg::ptx
