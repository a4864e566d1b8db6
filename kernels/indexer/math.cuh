// A math warp: it multiplies, adds up the heads and stores the logits.
#pragma once

#include "common/fp8.cuh"
#include "indexer/params.cuh"
#include "ptx/launch.cuh"
#include "ptx/wgmma.cuh"

namespace dg {

template <FloatType kType>
class IndexerMath : Indexer {
  static constexpr int kBytes = kType == FloatType::kFp32 ? 4 : 2;

 public:
  DG_DEVICE IndexerMath(const IndexerParams& params, IndexerStorage& shared, int warp)
      : p(params), shared(shared), warp(warp), lane(ptx::lane()) {}

  DG_DEVICE void run() {
    if (p.cleans) clean();
#pragma unroll 1
    for (RingPosition<2> at;; at.advance()) {
      shared.query_ring.wait_full(at);
      const int stages = ptx::uniform(shared.queries[at.slot].segment.stages);
      if (stages == 0) return;
      ptx::fence_for_async_proxy();
      take_segment(at.slot, stages);
      shared.query_ring.empty[at.slot].arrive();
    }
  }

 private:
  const IndexerParams& p;
  IndexerStorage& shared;
  const int warp;
  const u32 lane;
  RingPosition<kStages> key_at;
  float weights[kLaneHeads];

  // Writes -inf outside the ranges. With fewer rows than warps, several share a row.
  DG_DEVICE void clean() const {
    const int rows = p.sequences * p.queries, warps = gridDim.x * kMathWarps;
    const int parts = max(warps / rows, 1), part_cols = ceil_div(p.width, 128 * parts) * 128;
#pragma unroll 1
    for (int item = blockIdx.x + gridDim.x * warp; item < rows * parts; item += warps) {
      const int row = item / parts, first = item % parts * part_cols;
      const int end = min(first + part_cols, p.width);
      const KeyRange range = range_of(p, row / p.queries, row % p.queries);
      const int origin = p.shifts ? range.start : 0;
      fill(row, first, min(end, range.start - origin));
      fill(row, max(first, range.end - origin), end);
    }
    __syncwarp();
  }

  DG_DEVICE void fill(int row, int first, int end) const {
    u8* const out = p.out + row * p.out_row_bytes;
#pragma unroll 4
    for (int col = first + lane; col < end; col += 32) {
      store_one(kType, out + i64(col) * kBytes, __uint_as_float(0xff800000));
    }
  }

  DG_DEVICE void take_segment(int slot, int stages) {
    const IndexerStorage::Queries& queries = shared.queries[slot];
#pragma unroll
    for (int i = 0; i < kLaneHeads; ++i) {
      weights[i] = 0.5f * queries.weights[warp / 4 * kCols + lane % 4 * kLaneHeads + i];
    }
    const Segment segment = queries.segment;
    const int query = warp / 4 * kQueries + lane % 4 / kQueryLanes;
    const KeyRange range = queries.ranges[query];
    // Where lanes share a query, each stores one of the two keys that they hold.
    constexpr int kOwnKeys = kQueryLanes == 1 ? 2 : 1;
    const int row = warp % 4 * 16 + lane / 4 + lane % kQueryLanes % 2 * 8;
    const u32 count = lane % kQueryLanes < 2 ? range.end - range.start : 0;
    u32 place = segment.first_key + row - range.start;
    const i64 out_row = i64(segment.sequence) * p.queries + segment.first_query + query;
    const i64 col = segment.first_key + row - (p.shifts ? range.start : 0);
    u8* out = p.out + out_row * p.out_row_bytes + col * kBytes;
    const u32 heads =
        ptx::uniform(ptx::descriptor_of(shared.heads[slot] + warp / 4 * kCols * kLine));
    const u32 keys = ptx::uniform(ptx::descriptor_of(shared.keys));
#pragma unroll 1
    for (; stages > 0; --stages, place += kStageKeys, out += kStageKeys * kBytes) {
      shared.key_ring.wait_full(key_at);
#pragma unroll
      for (int first = 0; first < kStageKeys; first += kProductKeys) {
        float product[kCols / 2], scales[kOwnKeys], sums[2];
        const u32 rows = keys + (key_at.slot * kStageKeys + first) * (kLine / 16);
        ptx::start_product<kLine>(product, rows, heads);
#pragma unroll
        for (int i = 0; i < kOwnKeys; ++i) {
          scales[i] = shared.scales[key_at.slot][first + row + 8 * i];
        }
        ptx::finish_product<0>(product);
        if (first + kProductKeys == kStageKeys) shared.key_ring.empty[key_at.slot].arrive();
        add_heads(product, sums);
#pragma unroll
        for (int i = 0; i < kOwnKeys; ++i) {
          const int key = first + 8 * i;
          store_if(place + key < count, out + key * kBytes, sums[i] * scales[i]);
        }
      }
      key_at.advance();
    }
  }

  // With a branch the compiler would put the sums inside it, and lose the warp's convergence.
  DG_DEVICE static void store_if(bool condition, u8* address, float value) {
    if constexpr (kType == FloatType::kFp32) {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(
                       u32(condition)), "l"(address), "f"(value));
    } else {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(
                       u32(condition)), "l"(address), "h"(u16(pack_pair(kType, value, 0.0f))));
    }
  }

  // An addition runs at twice the rate of a maximum, and keeps a NaN too.
  DG_DEVICE static float twice_relu(float x) { return x + fabsf(x); }

  // Each quarter of the heads is added in order, and then the quarters in pairs. So the bits are
  // the same however many lanes share a query.
  DG_DEVICE void add_heads(const float (&product)[kCols / 2], float (&sums)[2]) const {
    constexpr int kQuarter = kHeads / 4;
    float parts[2][kQueries] = {};
#pragma unroll
    for (int v = 0; v < kCols / 2; ++v) {
      const int head = v / 4 * 2 + v % 2;
      float& part = parts[v / 2 % 2][head / kQuarter];
      part = fmaf(twice_relu(product[v]), weights[head], part);
    }
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const float* const part = parts[key];
      sums[key] = part[0];
      if constexpr (kQueries > 1) sums[key] += part[1];
      if constexpr (kQueries > 2) sums[key] += part[2] + part[3];
    }
    if constexpr (kQueryLanes > 1) {
      const bool is_odd = lane % 2;
      const float own = is_odd ? sums[1] : sums[0], other = is_odd ? sums[0] : sums[1];
      sums[0] = own + __shfl_xor_sync(kAllLanes, other, 1);
    }
    if constexpr (kQueryLanes > 2) sums[0] += __shfl_xor_sync(kAllLanes, sums[0], 2);
  }
};

}  // namespace dg
