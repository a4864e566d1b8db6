// The warpgroup's asynchronous matrix multiplication.
//
// An asm statement needs literal text. So the prelude defines DG_WGMMA_WIDTHS(X), which calls X for
// each width that the kernel uses, with:
//   width        the instruction's N
//   registers    "%0, %1, ...", one for each accumulator
//   in0 to in4   the names of the operands that follow those
//   ...          "+f"(d[0]), "+f"(d[1]), ...
#pragma once

#include "ptx/barrier.cuh"

namespace dg::ptx {

// The low word of a matrix descriptor: the tile's address, in units of 16 bytes.
DG_DEVICE u32 descriptor_of(const void* tile) { return (shared_address(tile) & 0x3ffff) >> 4; }

// The high word, 0x40000040, says: 128-byte swizzle, and 1024 bytes from 8 rows to the next 8.
// Each of a product's four steps moves 32 bytes along K; the first one drops the old values.
#define DG_DESCRIBE(name, input, step) \
  "add.u32 low, " input ", 2 * " #step "; mov.b64 " name ", {low, 0x40000040};"
#define DG_FROM_SHARED(width, registers, in0, in1, step)           \
  DG_DESCRIBE("rows", in0, step) DG_DESCRIBE("cols", in1, step)    \
  "wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3.e4m3 "  \
  "{" registers "}, rows, cols, " #step " > 0, 1, 1;\n"
#define DG_BEGIN "{ .reg .b32 low; .reg .b64 rows, cols; wgmma.fence.sync.aligned;\n"
#define DG_COMMIT "wgmma.commit_group.sync.aligned; }"

// Starts `d = rows @ cols.T` over kDepth of K, which is 32 or 128, as one group. Both operands are
// E4M3 in shared memory.
//
// The old values are declared as inputs although they are dropped: otherwise the compiler holds
// two products at once, and spills.
#define DG_START_PRODUCT(width, registers, in0, in1, in2, in3, in4, ...)                      \
  template <int kDepth>                                                                       \
  DG_DEVICE void start_product(float (&d)[width / 2], u32 rows, u32 cols) {                   \
    if constexpr (kDepth == 32) {                                                             \
      asm volatile(DG_BEGIN DG_FROM_SHARED(width, registers, in0, in1, 0) DG_COMMIT           \
                   : __VA_ARGS__ : "r"(rows), "r"(cols) : "memory");                          \
    } else {                                                                                  \
      asm volatile(DG_BEGIN DG_FROM_SHARED(width, registers, in0, in1, 0)                     \
                   DG_FROM_SHARED(width, registers, in0, in1, 1)                              \
                   DG_FROM_SHARED(width, registers, in0, in1, 2)                              \
                   DG_FROM_SHARED(width, registers, in0, in1, 3) DG_COMMIT                    \
                   : __VA_ARGS__ : "r"(rows), "r"(cols) : "memory");                          \
    }                                                                                         \
  }
DG_WGMMA_WIDTHS(DG_START_PRODUCT)

// Comes between the registers' last change and the steps that read them.
DG_DEVICE void fence_steps() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Starts one step of a product whose rows are in registers, and which `commit_product` ends. Unless
// kAdds, it drops the old values. The prelude's DG_STEP_TYPES names the depth and the types, and
// DG_STEP_FLAGS is what follows the flag that says whether it adds.
#define DG_FROM_REGISTERS(width, registers, in0, in1, in2, in3, in4, step, ...)               \
  asm volatile("{ .reg .b32 low; .reg .b64 cols;" DG_DESCRIBE("cols", in4, 0)                 \
               "wgmma.mma_async.sync.aligned.m64n" #width DG_STEP_TYPES " {" registers "},"   \
               "{" in0 "," in1 "," in2 "," in3 "}, cols, " #step " > 0, " DG_STEP_FLAGS "; }" \
               : __VA_ARGS__ : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(cols))
#define DG_START_STEP(width, registers, in0, in1, in2, in3, in4, ...)                         \
  template <bool kAdds>                                                                       \
  DG_DEVICE void start_step(float (&d)[width / 2], const u32 (&r)[4], u32 cols) {             \
    if constexpr (kAdds) {                                                                    \
      DG_FROM_REGISTERS(width, registers, in0, in1, in2, in3, in4, 1, __VA_ARGS__);           \
    } else {                                                                                  \
      DG_FROM_REGISTERS(width, registers, in0, in1, in2, in3, in4, 0, __VA_ARGS__);           \
    }                                                                                         \
  }
#ifdef DG_STEP_TYPES
DG_WGMMA_WIDTHS(DG_START_STEP)
#endif

DG_DEVICE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DG_DEVICE void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Waits for `product`, leaving `kPending` later groups running.
template <int kPending, int kCount>
DG_DEVICE void finish_product(float (&product)[kCount]) {
  wait_products<kPending>();
  // Keeps the compiler from reading the registers before the wait.
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(product[i]));
}

}  // namespace dg::ptx
