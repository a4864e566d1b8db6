// The sparse-attention indexer: for each query and each key in its range, the sum over the heads of
// weight * relu(q . k), times the key's scale.
#include "indexer/load.cuh"
#include "indexer/math.cuh"
#include "indexer/schedule.cuh"

namespace dg {

extern "C" __global__ void __launch_bounds__(32 * Indexer::kWarps, Indexer::kCtasPerSm)
    dg_aot_indexer(const __grid_constant__ IndexerParams p) {
  static_assert(sizeof(IndexerStorage) <= Indexer::kSmemBytes, "Python plans with another size");
  extern __shared__ __align__(1024) u8 memory[];
  IndexerStorage& shared = *reinterpret_cast<IndexerStorage*>(memory);
  const int warp = ptx::uniform(threadIdx.x / 32);
  ptx::launch_dependents();
  if (warp < 4 && ptx::elect_one()) {
    if (warp == 0) shared.key_ring.init_full(IndexerLoader::kKeyArrivals);
    if (warp == 1) shared.key_ring.init_empty(32 * Indexer::kMathWarps);
    if (warp == 2) shared.query_ring.init_full(IndexerLoader::kQueryArrivals);
    if (warp == 3) shared.query_ring.init_empty(32 * Indexer::kMathWarps);
    if (warp == 3) ptx::prefetch_map(p.key_map);
    ptx::fence_barrier_init();
  }
  const Schedule schedule(p, shared);
  __syncthreads();
  ptx::wait_for_preceding_kernel();
  schedule.count(warp);
  if (warp >= Indexer::kMathWarps) {
    IndexerLoader loader(p, shared);
    const bool has_keys = warp == Indexer::kMathWarps;
    schedule.for_each_segment([&](const Segment& segment) {
      has_keys ? loader.load_stages(segment) : loader.load_queries(segment);
    });
    if (!has_keys) loader.finish();
    ptx::wait_words();
  } else if (p.out_type == FloatType::kFp32) {
    IndexerMath<FloatType::kFp32>(p, shared, warp).run();
  } else {
    IndexerMath<FloatType::kBf16>(p, shared, warp).run();
  }
}

}  // namespace dg
