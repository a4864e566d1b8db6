// The two warps that load: one each segment's queries, and the other its keys.
#pragma once

#include "indexer/params.cuh"
#include "ptx/launch.cuh"

namespace dg {

// The scale of a key whose page does not exist.
__device__ const u32 kNanBits = 0x7fffffff;

class IndexerLoader : Indexer {
 public:
  static constexpr int kKeyArrivals = 32 + 1, kQueryArrivals = 2 * 32;

  DG_DEVICE IndexerLoader(const IndexerParams& params, IndexerStorage& shared)
      : p(params), shared(shared), lane(ptx::lane()) {}

  DG_DEVICE void load_stages(const Segment& segment) {
    int pages = 0, used = 32;  // each lane holds one of the next pages' numbers
#pragma unroll 1
    for (int stage = 0; stage < segment.stages; ++stage) {
      const int key = segment.first_key + stage * kStageKeys;
      shared.key_ring.wait_empty(key_at);
      ptx::Barrier& full = shared.key_ring.full[key_at.slot];
      if (ptx::elect_one()) full.arrive_expecting(kStageKeys * kLine);
      if constexpr (kPaged) {
#pragma unroll 1
        for (int row = 0; row < kStageKeys; row += p.page_keys) {
          if (used == 32) pages = read_table(segment.sequence, key + row), used = 0;
          load_page(__shfl_sync(kAllLanes, pages, used++), row, full);
        }
      } else {
        load_keys(key, full);
      }
      full.arrive_after_copies();
      key_at.advance();
    }
  }

  // A segment of no stages ends the math warps.
  DG_DEVICE void finish() {
    shared.query_ring.wait_empty(query_at);
    publish({});
  }

  // Queries past the end keep stale values, which reach only logits that are never stored. The
  // heads that a query lacks, up to kHeads, are zeros with a weight of zero.
  DG_DEVICE void load_queries(const Segment& segment) {
    const u32 heads = min(p.queries - segment.first_query, kGroupQueries) * kHeads;
    const i64 row = i64(segment.sequence) * p.queries + segment.first_query;
    const u32 cell = lane % 8, bytes = 16 * cell < p.depth ? 16 : 0;
    const u8* const q = p.q + row * p.q_row_bytes + bytes * cell;
    shared.query_ring.wait_empty(query_at);
    const u32 tile = ptx::shared_address(shared.heads[query_at.slot]);
    IndexerStorage::Queries& queries = shared.queries[query_at.slot];
#pragma unroll 1
    for (u32 first = 0; first < heads; first += kHeads) {
      const u8* from = q + first / kHeads * p.q_row_bytes + lane / 8 * p.q_head_bytes;
      const u32 first_line = column_of(first) + column_of(lane / 8);
#pragma unroll
      for (u32 head = 0; head < kHeads; head += 4, from += 4 * p.q_head_bytes) {
        const u32 line = first_line + column_of(head);
        const u32 to = tile + line * kLine + 16 * (cell ^ line % 8);  // swizzled
        ptx::copy_cell(to, from, head + lane / 8 < p.heads ? bytes : 0);
      }
    }
#pragma unroll 2
    for (u32 i = lane; i < heads; i += 32) {
      const i64 at = (row + i / kHeads) * p.weight_row_stride + i % kHeads * p.weight_head_stride;
      ptx::copy_word_if(i % kHeads < p.heads, &queries.weights[i], p.weights + at);
    }
    if (lane < kGroupQueries) {
      queries.ranges[lane] = range_of(p, segment.sequence, segment.first_query + lane);
    }
    publish(segment);
  }

 private:
  const IndexerParams& p;
  IndexerStorage& shared;
  const u32 lane;
  RingPosition<kStages> key_at;
  RingPosition<2> query_at;

  DG_DEVICE void publish(const Segment& segment) {
    if (lane == 0) shared.queries[query_at.slot].segment = segment;
    ptx::Barrier& full = shared.query_ring.full[query_at.slot];
    full.arrive_after_copies();
    full.arrive();
    query_at.advance();
  }

  DG_DEVICE void load_keys(int key, ptx::Barrier& full) {
    const u32 stage = ptx::shared_address(shared.keys[key_at.slot]);
    if (ptx::elect_one()) ptx::load_box<false, false>(stage, full, p.key_map, 0, {key, 0}, 0);
#pragma unroll
    for (int i = 0; i < kStageKeys; i += 32) {
      const int at = min(key + i + int(lane), p.keys - 1);
      ptx::copy_word(&shared.scales[key_at.slot][i + lane], p.scales + at * p.scale_stride);
    }
  }

  DG_DEVICE int read_table(int sequence, int key) const {
    const int shift = __ffs(p.page_keys) - 1;
    return p.table.at(sequence, min((key >> shift) + int(lane), (p.keys - 1) >> shift));
  }

  DG_DEVICE void load_page(int page, int row, ptx::Barrier& full) {
    const bool exists = u32(page) < u32(p.pages);
    const u32 stage = ptx::shared_address(shared.keys[key_at.slot] + row * kLine);
    if (ptx::elect_one()) {
      ptx::load_box<false, true>(stage, full, p.key_map, 0, {0, exists ? page : 0}, 0);
    }
#pragma unroll 1
    for (int i = lane; i < p.page_keys; i += 32) {
      const float* const nan = reinterpret_cast<const float*>(&kNanBits);
      const float* const scale = exists ? p.scales + page * p.scale_stride + i : nan;
      ptx::copy_word(&shared.scales[key_at.slot][row + i], scale);
    }
  }
};

}  // namespace dg
