// A ring of buffers that producers fill and consumers drain.
#pragma once

#include "ptx/barrier.cuh"

namespace dg {

template <int kSlots>
struct Cursor {
  int slot = 0, lap = 0;  // only the lap's parity is kept

  DG_DEVICE void advance() {
    if (++slot == kSlots) slot = 0, lap ^= 1;
  }

  // At most to the ring's end.
  DG_DEVICE void advance_by(int count) {
    slot += count;
    if (slot == kSlots) slot = 0, lap ^= 1;
  }
};

template <int kSlots>
struct Ring {
  ptx::Barrier full[kSlots + 1], empty[kSlots];  // the last of `full` never leaves its first phase

  DG_DEVICE void init_full(int producers) {
#pragma unroll
    for (int i = 0; i <= kSlots; ++i) full[i].init(producers);
  }

  DG_DEVICE void init_empty(int consumers) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) empty[i].init(consumers);
  }

  DG_DEVICE void wait_full(Cursor<kSlots> at) { full[at.slot].wait(at.lap); }

  // In place of a branch, it asks a barrier that always answers at once.
  DG_DEVICE void wait_full_if(bool condition, Cursor<kSlots> at) {
    full[condition ? at.slot : kSlots].wait(condition ? at.lap : 1);
  }

  // A new barrier counts as having completed the phase before its first, so lap 0 passes.
  DG_DEVICE void wait_empty(Cursor<kSlots> at) { empty[at.slot].wait(at.lap ^ 1); }

  // The same for a slot that is known by its entry of `full`, which saves a register.
  DG_DEVICE static void wait_empty(ptx::Barrier* entry, int lap) { entry[kSlots + 1].wait(lap ^ 1); }
};

}  // namespace dg
