// Shared-memory addresses and mbarriers, in this CTA and across its cluster.
#pragma once

#include "types.cuh"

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

  DG_DEVICE void arrive_at(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank))
                 : "memory");
  }

  DG_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Holds the phase open until this thread's `copy_word` calls have landed.
  DG_DEVICE void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Whether the phase has completed, without waiting.
  DG_DEVICE u32 peek(int parity) {
    u32 done;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  // `seen` is the result of an earlier peek at the same phase.
  DG_DEVICE void wait(int parity, u32 seen = 0) {
#ifdef DG_WATCHDOG
    // Debug builds turn a deadlock into an error after about a second.
    const i64 deadline = clock64() + (1ll << 31);
    while (!peek(parity)) {
      if (clock64() > deadline) __trap();
    }
#else
    // With the loop in here, the compiler keeps treating the warp as converged.
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p bra.uni done;"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra.uni again;"
        "  done: }" ::"r"(address()),
        "r"(parity), "r"(seen)
        : "memory");
#endif
  }
};

}  // namespace dg::ptx
