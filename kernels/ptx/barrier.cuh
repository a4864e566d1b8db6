// Shared-memory addresses and mbarriers, in this CTA and across its cluster.
#pragma once

#include "common/types.cuh"

namespace dg::ptx {

DG_DEVICE u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// Where the same object lies in the cluster's CTA number `rank`.
DG_DEVICE u32 peer_address(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Makes initialised barriers visible to the cluster and to the copy engine.
DG_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

struct Barrier {
  u64 state;

  DG_DEVICE u32 address() const { return shared_address(this); }

  DG_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  DG_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  DG_DEVICE void arrive_if(bool condition) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(u32(condition))
        : "memory");
  }

  DG_DEVICE void arrive_at_if(int rank, bool condition) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
        ::"r"(peer_address(this, rank)), "r"(u32(condition))
        : "memory");
  }

  DG_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's `copy_word` calls have landed.
  DG_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // For a warp that is far ahead. `wait` wakes so often that it slows the other warps.
  DG_DEVICE void wait_asleep(int parity) {
#ifdef DG_WATCHDOG
    wait(parity);
#else
    asm volatile(
        "{ .reg .pred p; again: mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1;"
        "  @!p nanosleep.u32 400; @!p bra.uni again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
#endif
  }

  DG_DEVICE void wait(int parity) {
#ifdef DG_WATCHDOG
    // Debug builds turn a deadlock into an error after about a second.
    const i64 deadline = clock64() + (1ll << 31);
    for (u32 done = 0; !done;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
          "  selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(address()), "r"(parity)
          : "memory");
      if (clock64() > deadline) __trap();
    }
#else
    // With the loop in here, the compiler keeps treating the warp as converged.
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "  @!p bra.uni again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
#endif
  }
};

}  // namespace dg::ptx
