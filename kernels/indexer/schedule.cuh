// The work is flattened over all groups' stages, and split evenly among the CTAs.
//
// Every CTA works that out for itself from the ranges, so nothing is prepared for a launch.
#pragma once

#include "indexer/params.cuh"
#include "ptx/launch.cuh"

namespace dg {

class Schedule : Indexer {
 public:
  DG_DEVICE Schedule(const IndexerParams& params, IndexerStorage& shared)
      : p(params), shared(shared), groups(p.sequences * p.groups),
        warp_groups(ceil_div(groups, 32 * kWarps) * 32), fraction(~0u / gridDim.x) {}

  // By the whole CTA. Each warp adds up some of the groups, unless one warp can see them all.
  DG_DEVICE void count(int warp) const {
    if (groups <= 32) return;
    const int first = warp * warp_groups, end = min(first + warp_groups, groups);
    u32 sum = 0;
#pragma unroll 1
    for (int group = first + ptx::lane(); group < end; group += 32) sum += cost_of(whole(group));
    sum = __reduce_add_sync(kAllLanes, sum);
    if (ptx::lane() == 0) shared.costs[warp] = sum;
    __syncthreads();
  }

  // By a warp, once all have counted.
  template <class Take>
  DG_DEVICE void for_each_segment(Take take) const {
    u32 begin = 0, end = 1, done = 0;
    int first = 0;
    if (groups > 32) {
      const u32 own = ptx::lane() < kWarps ? shared.costs[ptx::lane()] : 0;
      const u32 through = ptx::sum_through_lane(own);
      share_out(from_lane(through, 31), begin, end);
      const int skipped = __popc(__ballot_sync(kAllLanes, through <= begin));
      done = skipped ? from_lane(through, skipped - 1) : 0, first = skipped * warp_groups;
    }
#pragma unroll 1
    for (; done < end && first < groups; first += 32) {
      Segment own = whole(min(first + ptx::lane(), groups - 1));
      if (first + ptx::lane() >= groups) own.stages = 0;
      if (groups <= 32) share_out(__reduce_add_sync(kAllLanes, cost_of(own)), begin, end);
      const u32 stop = done + ptx::sum_through_lane(cost_of(own)), start = stop - own.stages;
      const u32 from = max(start, begin), to = min(stop, end);
      own.first_key += (from - start) * kStageKeys;
#pragma unroll 1
      for (u32 lanes = __ballot_sync(kAllLanes, from < to); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        take(Segment{from_lane(own.sequence, lane), from_lane(own.first_query, lane),
                     from_lane(own.first_key, lane), from_lane(to - from, lane)});
      }
      done = from_lane(stop, 31);
    }
  }

 private:
  const IndexerParams& p;
  IndexerStorage& shared;
  const int groups, warp_groups;
  const u32 fraction;  // of 2^32, for each CTA

  DG_DEVICE void share_out(u32 total, u32& begin, u32& end) const {
    begin = __umulhi(total, blockIdx.x * fraction);
    end = blockIdx.x + 1 == gridDim.x ? total : __umulhi(total, (blockIdx.x + 1) * fraction);
  }

  DG_DEVICE static int from_lane(int value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }

  // Loading the queries counts as one stage.
  DG_DEVICE static u32 cost_of(const Segment& group) { return group.stages + (group.stages > 0); }

  // From the first key of any of its queries to the last.
  DG_DEVICE Segment whole(u32 group) const {
    const int sequence = kPaged ? group / p.groups : 0;
    const int first_query = (group - sequence * p.groups) * kGroupQueries;
    int start = p.keys, end = 0;
#pragma unroll
    for (int i = 0; i < kGroupQueries; ++i) {
      const KeyRange range = range_of(p, sequence, first_query + i);
      if (range.start < range.end) start = min(start, range.start), end = max(end, range.end);
    }
    start &= ~31;  // so that stores cover whole sectors
    return {sequence, first_query, start, ceil_div(max(end - start, 0), kStageKeys)};
  }
};

}  // namespace dg
