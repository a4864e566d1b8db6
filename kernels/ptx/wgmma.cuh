// The warpgroup's asynchronous FP8 matrix multiplication.
//
// An asm statement needs literal text, so the renderer defines, for the kernel's one width:
//   DG_WGMMA_COLS         the instruction's N, as a string
//   DG_WGMMA_REGISTERS    "%0, %1, ...", one for each accumulator
//   DG_WGMMA_OUTPUTS(d)   "+f"(d[0]), "+f"(d[1]), ...
//   DG_WGMMA_ROWS_INPUT, DG_WGMMA_COLS_INPUT   the names of the two operands after those
#pragma once

#include "ptx/barrier.cuh"

namespace dg::ptx {

// The low word of a matrix descriptor: the tile's address, in units of 16 bytes.
DG_DEVICE u32 descriptor_of(const void* tile) { return (shared_address(tile) & 0x3ffff) >> 4; }

// The high word, 0x40000040, says: 128-byte swizzle, and 1024 bytes from 8 rows to the next 8.
// Each step moves 32 bytes along K.
#define DG_WGMMA_STEP(offset, keep)                                                     \
  "add.u32 low, " DG_WGMMA_ROWS_INPUT ", " #offset "; mov.b64 rows, {low, 0x40000040};" \
  "add.u32 low, " DG_WGMMA_COLS_INPUT ", " #offset "; mov.b64 cols, {low, 0x40000040};" \
  "wgmma.mma_async.sync.aligned.m64n" DG_WGMMA_COLS "k32.f32.e4m3.e4m3 "                \
  "{" DG_WGMMA_REGISTERS "}, rows, cols, " #keep ", 1, 1;\n"

// Starts `product = rows @ cols.T` over 128 of K, as one group.
template <int kCount>
DG_DEVICE void start_product(float (&product)[kCount], u32 rows, u32 cols) {
  asm volatile("{ .reg .b32 low; .reg .b64 rows, cols; wgmma.fence.sync.aligned;\n"
               DG_WGMMA_STEP(0, 0) DG_WGMMA_STEP(2, 1) DG_WGMMA_STEP(4, 1) DG_WGMMA_STEP(6, 1)
               "wgmma.commit_group.sync.aligned; }"
               : DG_WGMMA_OUTPUTS(product)
               : "r"(rows), "r"(cols)
               : "memory");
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
