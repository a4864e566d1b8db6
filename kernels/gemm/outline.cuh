// The outline of every GEMM kernel: a persistent, warp-specialised CTA.
//
// It has one to three math warpgroups and one producer warpgroup. Of the producer's four warps, two
// load scales, one loads operands, and one stores results or else helps to gather.
#pragma once

#include "gemm/audit.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/scales/warps.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/split_k.cuh"

namespace dg {

// A kernel's argument, and the three policies that say what it does beside multiplying.
template <class ParamsType, template <class> class SchedulerPolicy,
          template <class> class LoaderPolicy, template <class> class EpiloguePolicy>
struct Fusion {
  using Params = ParamsType;
  template <class G> using Scheduler = SchedulerPolicy<G>;
  template <class G> using Loader = LoaderPolicy<G>;
  template <class G> using Epilogue = EpiloguePolicy<G>;
};

// A kernel is a config, a format's two policies and a fusion's three. gemm/policies.cuh has their
// contract. The templates in gemm/ take this type as `G`.
template <class Config, template <class> class WeightsPolicy, template <class> class ScalingPolicy,
          class Fusion>
struct Gemm : Geometry<Config> {
  using Weights = WeightsPolicy<Gemm>;
  using Scaling = ScalingPolicy<Gemm>;
  using Scheduler = typename Fusion::template Scheduler<Gemm>;
  using Loader = typename Fusion::template Loader<Gemm>;
  using Epilogue = typename Fusion::template Epilogue<Gemm>;
  using Params = typename Fusion::Params;

  // All of the kernel's argument, for the policies that need more than a plain GEMM does.
  DG_DEVICE static const Params& all_of(const GemmParams& p) {
    return static_cast<const Params&>(p);
  }
};

// A warp initialises one barrier at a time, so four warps share the work. A chain of `warp == i`
// would become a jump table, whose cold read delays the first load.
template <class G>
DG_DEVICE void init_barriers(SharedStorage<G>& shared, int warp) {
  if (warp >= 4 || !ptx::elect_one()) return;
  if (warp < 2) {
    constexpr int kLanes = G::kIsPacked ? 32 : 1;
    if (warp & 1) {
      shared.stage_ring.init_empty(kLanes * G::kMathWarps * G::kMulticast);
    } else {
      shared.stage_ring.init_full(G::Loader::kArrivals);
    }
  } else if (warp & 1) {
    shared.staging_ring.init_full(G::Epilogue::kArrivals);
    shared.staging_ring.init_empty(32);
#pragma unroll
    for (int i = 0; G::kSplitK > 1 && i < G::kMathWarps; ++i) shared.exchange[i].init(1);
  } else {
    shared.scale_ring.init_full(ScaleWarps<G>::kArrivals);
    shared.scale_ring.init_empty(32 * G::kMathWarps);
  }
  ptx::fence_barrier_init();
}

template <class G>
DG_DEVICE void run_math_warp(const GemmParams& p, const ClusterCoord<G>& cta,
                             SharedStorage<G>& shared, int warp) {
  using Epilogue = typename G::Epilogue;
  Mainloop<G> mainloop(p, cta, shared, warp);
  SplitK<G> split(cta, shared, warp);
  RingPosition<Epilogue::kStagingSlots> staging_at;
  ptx::wait_for_preceding_kernel();
  if (__builtin_expect(has_bad_bounds<G>(p, warp), false)) {
    mainloop.skip_all_tiles();
    Epilogue(p, shared, warp).finish();
    return fill_unowned<G>(p, warp, true);
  }
  for (OutputTile next = mainloop.first_tile(); __all_sync(kAllLanes, next.group >= 0);) {
    const OutputTile tile = uniform(next);
    Accumulators<G> acc;
    split.begin_tile();
    const auto given = Epilogue::read_ahead(p, tile);
    next = mainloop.run(acc, tile, p.bias != nullptr, p.keep_pace);
    split.exchange(acc);
    if (split.owns()) Epilogue(p, shared, warp).store(acc, tile, given, staging_at, next.group < 0);
    staging_at.advance();
    // Proves convergence to the compiler, which then keeps the main loop in uniform registers.
    __syncwarp();
  }
  Epilogue(p, shared, warp).finish();
  if (G::Scheduler::is_static(p)) return;  // a jump over what follows would delay the kernel's end
  if (has_padding<G>(p)) report_bad_blocks<G>(p, warp);
  fill_unowned<G>(p, warp, false);
}

// All the warps that load share this loop, so that the kernel holds the scheduler's
// code only once.
//
// Without a routing, every CTA knows its first tile at once and prepares it early: while the
// barriers are initialised and the preceding kernel runs. A routing can be read only after that,
// unless an earlier kernel wrote it.
template <class G>
DG_DEVICE void run_load_warp(const GemmParams& p, const ClusterCoord<G>& cta,
                             SharedStorage<G>& shared, bool loads_operands) {
  typename G::Loader operands(p, cta, shared);
  ScaleWarps<G> scales(p, shared);
  const bool is_static = G::Scheduler::is_static(p);
  const bool has_routing = G::kIsPacked && !G::kGated && p.routing_is_ready;
  if (!is_static) {
    if (loads_operands && !has_routing) operands.prefetch_experts();
    G::Scheduler::read_routing(p);
    wait_for_barrier_init<G>();
    if (!has_routing) ptx::wait_for_preceding_kernel();
  }
#pragma unroll 1
  for (typename G::Scheduler work(p, cta); work.next(); __syncwarp()) {
    const bool is_early = is_static && work.is_at_first_tile();
    if (loads_operands) {
      if (has_routing && work.is_at_first_tile()) {
        operands.prefetch_weights(work.expert, work.tile.n, work.tile.k);
      }
      if (work.expert >= 0) operands.load_tile(work.tile, work.expert, is_early);
    } else {
      if (work.expert >= 0) scales.load_tile(work.tile, work.expert, is_early, operands);
      // These warps run several blocks ahead of the math, so they have the time.
      if (has_padding<G>(p) && cta.split == 0) fill_padding<G>(p, work.tile);
    }
  }
  loads_operands ? operands.finish() : scales.finish();
}

template <class G>
DG_DEVICE void run_gemm(const GemmParams& p) {
  static_assert(sizeof(SharedStorage<G>) == G::kSmemBytes, "Python plans with another size");
  constexpr int kOperandWarp = G::kMathWarps + G::kScaleWarps;
  extern __shared__ __align__(1024) u8 memory[];
  SharedStorage<G>& shared = *reinterpret_cast<SharedStorage<G>*>(memory);
  const ClusterCoord<G> cta;
  const int warp = ptx::uniform(threadIdx.x / 32);

  // All warps start with an equal share of the registers. The producers give up most of theirs.
  if (warp < G::kMathWarps) {
    init_barriers(shared, warp);
    wait_for_barrier_init<G>();
    if constexpr (G::kProducerRegisters > 0) ptx::grow_registers<G::kMathRegisters>();
    run_math_warp(p, cta, shared, warp);
  } else {
    if constexpr (G::kProducerRegisters > 0) ptx::shrink_registers<G::kProducerRegisters>();
    const bool is_last = warp > kOperandWarp;
    if (!is_last || G::Loader::kGathers) {
      if (is_last) G::Loader::prefetch_maps(p);
      run_load_warp(p, cta, shared, warp >= kOperandWarp);
    } else {
      G::Loader::prefetch_maps(p);  // for the operand warp, which has no time to spare
      wait_for_barrier_init<G>();
      G::Epilogue::run_store_warp(p, shared);
    }
  }
}

// Defines the function DG_SYMBOL, from the prelude's config and format.
#define DG_GEMM_KERNEL(fusion)                                                         \
  using Kernel = Gemm<Config, DG_WEIGHTS, DG_SCALING, fusion>;                         \
  extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kCtasPerSm)   \
      DG_SYMBOL(const __grid_constant__ Kernel::Params p) {                            \
    run_gemm<Kernel>(p);                                                               \
  }

}  // namespace dg
