// A thread's place in its warp and cluster, register budgets, and dependent launch.
#pragma once

#include "common/types.cuh"

namespace dg::ptx {

DG_DEVICE int lane() { return threadIdx.x % 32; }

// The shuffle proves to the compiler that the whole warp holds one value, so that what is
// derived from it stays in uniform registers.
DG_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
DG_DEVICE int2 uniform(int2 pair) { return make_int2(uniform(pair.x), uniform(pair.y)); }

// The sum of this lane's value and those of all lanes before it.
DG_DEVICE u32 sum_through_lane(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += earlier;
  }
  return value;
}

// True in one lane of a converged warp, always the same one.
DG_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// A barrier of the CTA's first kThreads threads, which says whether any of them had the condition.
template <int kThreads>
DG_DEVICE bool any_among(bool condition) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, 5, %2, p;"
               "  selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(u32(condition)), "n"(kThreads)
               : "memory");
  return any;
}

DG_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

template <int kRegisters>
DG_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DG_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Returns once the preceding kernel has ended and its writes are visible. Before it, a thread
// may prefetch into L2, which stays coherent, and load what the caller has promised to be constant.
// It must not touch any other global memory.
DG_DEVICE void wait_for_preceding_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start its prologue once every CTA of this one has said so or ended.
DG_DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Makes the compiler work the value out.
DG_DEVICE void keep(u32 value) { asm volatile("nanosleep.u32 %0;" ::"r"(value & 1)); }

// What is derived from it cannot be hoisted out of a loop, where it would occupy registers.
DG_DEVICE u32 fresh_thread() {
  u32 thread;
  asm volatile("mov.u32 %0, %tid.x;" : "=r"(thread));
  return thread;
}

// The same for the lane.
DG_DEVICE u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}

}  // namespace dg::ptx
