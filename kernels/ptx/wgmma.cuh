// The warpgroup's asynchronous FP8 matrix multiplication.
//
// An asm statement needs literal text, so the renderer defines, for the kernel's one width:
//   DG_WGMMA_COLS         the instruction's N, as a string
//   DG_WGMMA_REGISTERS    "%0, %1, ...", one for each accumulator
//   DG_WGMMA_OUTPUTS(d)   "+f"(d[0]), "+f"(d[1]), ...
//   DG_WGMMA_IN0 to DG_WGMMA_IN16   the names of the operands that follow those
#pragma once

#include "ptx/barrier.cuh"

namespace dg::ptx {

// The low word of a matrix descriptor: the tile's address, in units of 16 bytes.
DG_DEVICE u32 descriptor_of(const void* tile) { return (shared_address(tile) & 0x3ffff) >> 4; }

// A warp's 16 rows by 128 of K, as wgmma takes them from registers.
struct RowFragments {
  u32 words[4][4];

  // `rows` is swizzled: the number of each 16-byte cell is flipped by its row's last three bits.
  DG_DEVICE void load(const u8* rows) {
    const u32 lane = threadIdx.x % 32;
    const u32 first = shared_address(rows) + lane % 16 * kScaleBlock + 16 * (lane / 16 ^ lane % 8);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      u32(&w)[4] = words[step];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "r"(first ^ 32 * step)
                   : "memory");
    }
  }
};

// The high word, 0x40000040, says: 128-byte swizzle, and 1024 bytes from 8 rows to the next 8.
// Each of a product's four steps moves 32 bytes along K; the first one drops the old values.
#define DG_DESCRIBE(name, input, step) \
  "add.u32 low, " input ", 2 * " #step "; mov.b64 " name ", {low, 0x40000040};"
#define DG_WGMMA(rows, step)                                             \
  DG_DESCRIBE("cols", DG_WGMMA_IN0, step)                                \
  "wgmma.mma_async.sync.aligned.m64n" DG_WGMMA_COLS "k32.f32.e4m3.e4m3 " \
  "{" DG_WGMMA_REGISTERS "}, " rows ", cols, " #step " > 0, 1, 1;\n"
#define DG_FROM_SHARED(step) DG_DESCRIBE("rows", DG_WGMMA_IN1, step) DG_WGMMA("rows", step)
#define DG_FROM_REGISTERS(step, a, b, c, d) \
  DG_WGMMA("{" DG_WGMMA_IN##a "," DG_WGMMA_IN##b "," DG_WGMMA_IN##c "," DG_WGMMA_IN##d "}", step)
#define DG_GROUP(steps)                                                    \
  "{ .reg .b32 low; .reg .b64 rows, cols; wgmma.fence.sync.aligned;\n" steps \
  "wgmma.commit_group.sync.aligned; }"
#define DG_FOUR(w) "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])

// Starts `product = rows @ cols.T` over 128 of K, as one group. The old values are declared as
// inputs although they are dropped: otherwise the compiler holds two products at once, and spills.
template <int kCount>
DG_DEVICE void start_product(float (&product)[kCount], u32 rows, u32 cols) {
  asm volatile(DG_GROUP(DG_FROM_SHARED(0) DG_FROM_SHARED(1) DG_FROM_SHARED(2) DG_FROM_SHARED(3))
               : DG_WGMMA_OUTPUTS(product)
               : "r"(cols), "r"(rows)
               : "memory");
}

template <int kCount>
DG_DEVICE void start_product(float (&product)[kCount], const RowFragments& rows, u32 cols) {
  asm volatile(DG_GROUP(DG_FROM_REGISTERS(0, 1, 2, 3, 4) DG_FROM_REGISTERS(1, 5, 6, 7, 8)
                        DG_FROM_REGISTERS(2, 9, 10, 11, 12) DG_FROM_REGISTERS(3, 13, 14, 15, 16))
               : DG_WGMMA_OUTPUTS(product)
               : "r"(cols), DG_FOUR(rows.words[0]), DG_FOUR(rows.words[1]), DG_FOUR(rows.words[2]),
                 DG_FOUR(rows.words[3])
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
