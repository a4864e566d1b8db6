// The warpgroup's asynchronous FP8 matrix multiplication.
//
// An asm statement needs literal text, so the renderer defines, for the kernel's one width:
//   DG_WGMMA_COLS         the instruction's N, as a string
//   DG_WGMMA_REGISTERS    "%0, %1, ...", one for each accumulator
//   DG_WGMMA_OUTPUTS(d)   "+f"(d[0]), "+f"(d[1]), ...
//   DG_WGMMA_IN0 and _IN1 the names of the two operands that follow those
#pragma once

#include "ptx/barrier.cuh"

namespace dg::ptx {

// The low word of a matrix descriptor: the tile's address, in units of 16 bytes.
DG_DEVICE u32 descriptor_of(const void* tile) { return (shared_address(tile) & 0x3ffff) >> 4; }

// The high word, 0x40000040, says: 128-byte swizzle, and 1024 bytes from 8 rows to the next 8.
// Each of a product's four steps moves 32 bytes along K; the first one drops the old values.
#define DG_DESCRIBE(name, input, step) \
  "add.u32 low, " input ", 2 * " #step "; mov.b64 " name ", {low, 0x40000040};"
#define DG_WGMMA(step)                                                              \
  DG_DESCRIBE("rows", DG_WGMMA_IN0, step) DG_DESCRIBE("cols", DG_WGMMA_IN1, step)   \
  "wgmma.mma_async.sync.aligned.m64n" DG_WGMMA_COLS "k32.f32.e4m3.e4m3 "            \
  "{" DG_WGMMA_REGISTERS "}, rows, cols, " #step " > 0, 1, 1;\n"

// The old values are declared as inputs although they are dropped: otherwise the compiler holds
// two products at once, and spills.
#define DG_PRODUCT(steps)                                                                 \
  asm volatile("{ .reg .b32 low; .reg .b64 rows, cols; wgmma.fence.sync.aligned;\n" steps \
               "wgmma.commit_group.sync.aligned; }"                                       \
               : DG_WGMMA_OUTPUTS(product)                                                \
               : "r"(rows), "r"(cols)                                                     \
               : "memory")

// Starts `product = rows @ cols.T` over kDepth of K, which is 32 or 128, as one group.
template <int kDepth, int kCount>
DG_DEVICE void start_product(float (&product)[kCount], u32 rows, u32 cols) {
  if constexpr (kDepth == 32) {
    DG_PRODUCT(DG_WGMMA(0));
  } else {
    DG_PRODUCT(DG_WGMMA(0) DG_WGMMA(1) DG_WGMMA(2) DG_WGMMA(3));
  }
}

// Waits for `product`, leaving `kPending` later groups running.
template <int kPending, int kCount>
DG_DEVICE void finish_product(float (&product)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  // Keeps the compiler from reading the registers before the wait.
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(product[i]));
}

}  // namespace dg::ptx
