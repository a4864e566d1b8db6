// Sorts the pairs by expert, by counting. A pair's place is its row in the experts' GEMMs.
//
// Each CTA places its own share, and needs the counts of all. So that none waits for another, it
// counts all pairs itself or, if they are many, takes each share's counts from an earlier launch.
// The order within an expert varies from run to run, which changes no row's result.
#pragma once

#include "moe/choices.cuh"
#include "ptx/launch.cuh"

namespace dg {

// Mirrored in dg_aot/ops/moe/params.py.
struct Sorting {
  int* ends;  // each expert's end row
  int* token_of_row;
  int* row_of_pair;  // negative for an expert of another rank
  int* counts;       // of each CTA's share, for each expert; null if no launch has counted
  int ctas, pairs_per_cta;
};

template <int kThreads>
class Sorter {
  static constexpr int kPerThread = kMostExperts / kThreads;

 public:
  DG_DEVICE Sorter(const Choices& choices, const Sorting& out) : choices(choices), out(out) {}

  DG_DEVICE void count(u32 cta) const {
    __shared__ int counts[kMostExperts];
    for (int i = threadIdx.x; i < kMostExperts; i += kThreads) counts[i] = 0;
    const u32 first = cta * out.pairs_per_cta;
    __syncthreads();
    ptx::wait_for_preceding_kernel();
    for_pairs<4>(first, min(first + out.pairs_per_cta, choices.pairs()), [&](u32, u32 expert) {
      if (expert < choices.experts) atomicAdd(&counts[expert], 1);
    });
    __syncthreads();
    for (int i = threadIdx.x; i < choices.experts; i += kThreads) {
      out.counts[cta * choices.experts + i] = counts[i];
    }
  }

  DG_DEVICE void place(u32 cta) const {
    // Each expert's pairs ahead of this CTA's share, and the others.
    __shared__ int counts[2][kMostExperts];
    for (int i = threadIdx.x; i < kMostExperts; i += kThreads) counts[0][i] = counts[1][i] = 0;
    const u32 pairs = choices.pairs(), first = cta * out.pairs_per_cta;
    __syncthreads();
    ptx::wait_for_preceding_kernel();
    if (out.counts) add_up_shares(counts[0], counts[1], cta);
    for_pairs<8>(0, out.counts ? 0 : pairs, [&](u32 pair, u32 expert) {
      if (expert < choices.experts) atomicAdd(&counts[pair >= first][expert], 1);
    });
    __syncthreads();
    add_starts(counts[0], counts[1], cta == 0);
    __syncthreads();
    for_pairs<4>(first, min(first + out.pairs_per_cta, pairs), [&](u32 pair, u32 expert) {
      const int row = expert < choices.experts ? atomicAdd(&counts[0][expert], 1) : -1;
      out.row_of_pair[pair] = row;
      if (row >= 0) out.token_of_row[row] = pair / choices.top_k;
    });
  }

 private:
  const Choices& choices;
  const Sorting& out;

  // Where there are enough, a thread has kAtOnce loads in flight.
  template <int kAtOnce, class Visit>
  DG_DEVICE void for_pairs(u32 first, u32 end, Visit visit) const {
    u32 pair = first + threadIdx.x;
#pragma unroll 1
    for (; choices.index_is_flat && pair + kThreads < end; pair += kAtOnce * kThreads) {
      u32 experts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        experts[i] = choices.expert_of<true>(min(pair + i * kThreads, end - 1));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (pair + i * kThreads < end) visit(pair + i * kThreads, experts[i]);
      }
    }
#pragma unroll 1
    for (; pair < end; pair += kThreads) visit(pair, choices.expert_of<false>(pair));
  }

  DG_DEVICE void add_up_shares(int* earlier, int* others, int cta) const {
#pragma unroll 1
    for (int expert = threadIdx.x; expert < choices.experts; expert += kThreads) {
      int before = 0, all = 0;
#pragma unroll 16
      for (int share = 0; share < out.ctas; ++share) {
        const int count = out.counts[share * choices.experts + expert];
        all += count, before += share < cta ? count : 0;
      }
      earlier[expert] = before, others[expert] = all - before;
    }
  }

  // Adds each expert's first row to `earlier`, which makes it this CTA's first row there.
  DG_DEVICE void add_starts(int* earlier, const int* others, bool writes_ends) const {
    __shared__ int warp_totals[kThreads / 32];
    const int first = threadIdx.x * kPerThread;
    int own = 0;
#pragma unroll
    for (int i = first; i < first + kPerThread; ++i) own += earlier[i] + others[i];
    const int through = ptx::sum_through_lane(own);
    if (ptx::lane() == 31) warp_totals[threadIdx.x / 32] = through;
    __syncthreads();
    const int of_warp = ptx::lane() < threadIdx.x / 32 ? warp_totals[ptx::lane()] : 0;
    int row = through - own + __reduce_add_sync(kAllLanes, of_warp);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int expert = first + i, count = earlier[expert] + others[expert];
      earlier[expert] += row;
      row += count;
      if (writes_ends && expert < choices.experts) out.ends[expert] = row;
    }
  }
};

}  // namespace dg
