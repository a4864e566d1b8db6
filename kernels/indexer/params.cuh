// The indexer's argument, its sizes and its shared memory.
#pragma once

#include "common/ring.cuh"
#include "ptx/copy.cuh"

namespace dg {

// A matrix of 4- or 8-byte integers. Strides count elements.
struct Indices {
  const u8* data;
  i64 row_stride, col_stride;
  i64 bytes;

  DG_DEVICE int at(int row, int col) const {
    return load_index(data, bytes, row * row_stride + col * col_stride);
  }
};

// Mirrored in dg_aot/ops/indexer/spec.py. Without pages there is one sequence.
struct IndexerParams {
  ptx::TensorMap key_map;
  const u8* q;
  i64 q_row_bytes, q_head_bytes;
  const float* weights;
  i64 weight_row_stride, weight_head_stride;
  const float* scales;
  i64 scale_stride;  // from key to key, or from page to page
  Indices starts, ends, table;
  u8* out;
  i64 out_row_bytes;
  FloatType out_type;
  int sequences, queries, groups;  // the last two are of one sequence
  int keys, depth, pages, page_keys, width;
  int end_step;  // 1 where a sequence's queries share one length, which is its last one's
  int cleans, shifts;
  u32 heads;  // at most kHeads
};

struct KeyRange {
  int start, end;
};

// A product is 64 keys, as wgmma's rows, by all heads of a warpgroup's queries. A group is the
// queries of all warpgroups, which share each stage of keys.
struct Indexer : Config {
  static constexpr int kLine = 128, kProductKeys = 64;
  static constexpr int kCols = kQueries * kHeads, kGroupQueries = kWarpgroups * kQueries;
  static constexpr int kMathWarps = 4 * kWarpgroups, kWarps = kMathWarps + 2;

  // Four lanes share a row of a product. The columns are laid out so that each of them gets
  // neighbouring heads of one query, which leaves little to add across lanes.
  static constexpr int kLaneHeads = kCols / 4, kQueryLanes = 4 / kQueries;
  DG_DEVICE static u32 column_of(u32 head) {
    const u32 first = head / kCols * kCols, lane = head % kCols / kLaneHeads, i = head % kLaneHeads;
    return first + i / 2 * 8 + 2 * lane + i % 2;
  }

  // Whatever the tensors hold, it lies among the keys, and its logits fit in a row.
  DG_DEVICE static KeyRange range_of(const IndexerParams& p, int sequence, int query) {
    const int last = p.queries - 1, at = min(query, last);
    const int start = kPaged ? 0 : min(max(p.starts.at(sequence, at), 0), p.keys);
    const int end = min(max(p.ends.at(sequence, at), 0) - p.end_step * (last - at), p.keys);
    return {start, start + (query > last ? 0 : min(max(end - start, 0), p.width))};
  }
};

// A run of a group's stages that one CTA takes.
struct Segment {
  int sequence, first_query, first_key, stages;
};

struct IndexerStorage {
  struct Queries {
    alignas(16) float weights[Indexer::kGroupQueries * Indexer::kHeads];
    KeyRange ranges[Indexer::kGroupQueries];
    Segment segment;
  };

  u8 keys[Indexer::kStages][Indexer::kStageKeys * Indexer::kLine];
  u8 heads[2][Indexer::kWarpgroups * Indexer::kCols * Indexer::kLine];
  float scales[Indexer::kStages][Indexer::kStageKeys];
  Queries queries[2];
  Ring<Indexer::kStages> key_ring;
  Ring<2> query_ring;
  u32 costs[Indexer::kWarps];
};

}  // namespace dg
