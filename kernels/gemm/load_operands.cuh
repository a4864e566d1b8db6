// The warp that streams both operands into the stages with TMA.
//
// It asks for no row outside an operand. The rows of a stage that it leaves out keep stale values,
// which reach only results that are never stored.
#pragma once

#include "gemm/params.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
class OperandLoader {
 public:
  DG_DEVICE OperandLoader(const GemmParams& params, const Place<G>& place, SharedStorage<G>& shared)
      : p(params), place(place), shared(shared), until_admission(params.admit_after) {}

  // The routing cannot be read yet, so this guesses that the first experts all have rows.
  DG_DEVICE void prefetch_experts() const {
    if (p.layout == Layout::kBatched || !p.prefetch_blocks) return;
    const u32 cluster = blockIdx.x / G::kClusterSize, spans_n = ceil_div(p.n, G::kSpanN);
    prefetch_weights(cluster / spans_n, cluster % spans_n * G::kSpanN + place.n * G::kTileN);
  }

  DG_DEVICE void load_tile(const Tile& tile, int expert, bool is_first) {
    // Of the clusters that share weights, the top one fetches them.
    if (is_first && p.layout == Layout::kBatched && tile.m < G::kSpanM) {
      prefetch_weights(expert, tile.n);
    }
    const Boxes boxes = boxes_of(tile, expert);
#pragma unroll 1
    for (int first = place.first_block; first < place.end_block;) {
      const int count = min(u32(place.end_block - first), until_admission), end = first + count;
      if (boxes.tokens > boxes.token_box_rows) {
        request_blocks<false, true>(boxes, first, end);
      } else if (p.weights_are_read_once) {
        request_blocks<true, false>(boxes, first, end);
      } else {
        request_blocks<false, false>(boxes, first, end);
      }
      first = end;
      if ((until_admission -= count) == 0) ptx::admit_next_kernel(), until_admission = ~0u;
    }
  }

  DG_DEVICE void finish() {
    if (p.admit_after > 0) ptx::admit_next_kernel();
    // Peers arrive on this CTA's barriers, so it must outlive their last arrival.
    if constexpr (G::kMulticast > 1) {
#pragma unroll 1
      for (int i = 0; i < G::kStages; ++i, at.advance()) shared.stage_ring.wait_empty(at);
    }
  }

 private:
  // What this CTA requests for each block of a tile: its slice of either operand.
  struct Boxes {
    int m, n, group, expert;  // where the slices start
    int tokens, weights;      // their rows; none if not positive
    int token_box_rows;
    int stage_bytes;  // what the whole cluster delivers to each of its CTAs
  };

  const GemmParams& p;
  const Place<G>& place;
  SharedStorage<G>& shared;
  Cursor<G::kStages> at;
  u32 until_admission;

  DG_DEVICE int first_token() const { return place.n * G::kSliceM; }
  DG_DEVICE int first_weight() const { return place.m * G::kSliceN; }

  DG_DEVICE Boxes boxes_of(const Tile& tile, int expert) const {
    using ptx::uniform;
    const u32 wanted = min(max(tile.m_end - tile.m, 0), G::kTileM);
    const int rest = wanted % G::kSliceM, whole = wanted - rest;
    // Short boxes cover the last slice's tokens, unless a full one does it with fewer requests and
    // inside the tensor. Only the grouped layout ever needs more than one.
    int covered = rest > p.short_rows && tile.m + whole + G::kSliceM <= p.m ? G::kSliceM : 0;
#pragma unroll 1
    while (covered < rest) covered += p.short_rows;
    const int tokens = uniform(whole + min(covered, G::kSliceM));
    const int weights = uniform(min(max(p.n - tile.n, 0), tile.is_half() ? G::kHalfN : G::kTileN));
    const int own_tokens = min(tokens - first_token(), G::kSliceM);
    const bool is_full = own_tokens == G::kSliceM;
    return {uniform(tile.m + first_token()), uniform(tile.n + first_weight()),
            uniform(tile.group),             uniform(expert),
            own_tokens,                      weights - first_weight(),
            is_full ? G::kSliceM : p.short_rows, (tokens + weights) * kScaleBlock};
  }

  // The map for a box of weights that has `rows` rows left to load.
  DG_DEVICE const ptx::TensorMap& weights_map(int rows) const {
    return rows < G::kBoxN ? p.b_maps.short_box : p.b_maps.full_box;
  }

  // Keeps DRAM busy while the preceding kernel drains.
  DG_DEVICE void prefetch_weights(int expert, int n) const {
    if (expert < p.groups && ptx::elect_one()) {
      const int end = min(place.end_block, place.first_block + p.prefetch_blocks);
#pragma unroll 1
      for (int block = place.first_block; block < end; ++block) {
#pragma unroll
        for (int box = 0; box < G::kBoxesN; ++box) {
          const int row = n + first_weight() + box * G::kBoxN;
          if (row < p.n) ptx::prefetch_box(weights_map(p.n - row), block * kScaleBlock, row, expert);
        }
      }
    }
    __syncwarp();
  }

  // This sets the pace for small tiles, so it holds nothing else. The whole warp runs it, because
  // the compiler gives up uniform registers after a loop that one lane runs.
  template <bool kReadOnce, bool kSeveralBoxes>
  DG_DEVICE void request_blocks(const Boxes& boxes, int first, int end) {
    const int base = place.part * G::kMulticast;
    u16 ranks_a = 0;
#pragma unroll
    for (int n = 0; n < G::kClusterN; ++n) ranks_a |= 1 << (base + n * G::kClusterM + place.m);
    const u16 ranks_b = ((1 << G::kClusterM) - 1) << (base + place.n * G::kClusterM);
    const bool is_short = boxes.token_box_rows < G::kSliceM;
    const ptx::TensorMap& tokens_map = is_short ? p.a_maps.short_box : p.a_maps.full_box;
#pragma unroll 1
    for (int k = first * kScaleBlock; k != end * kScaleBlock; k += kScaleBlock, at.advance()) {
      Stage<G>& stage = shared.stages[at.slot];
      ptx::Barrier& full = shared.stage_ring.full[at.slot];
      shared.stage_ring.wait_empty(at);
      // As late as can be, so that nothing is left to fetch or compute when it returns.
      if (k == first * kScaleBlock) ptx::wait_for_preceding_kernel();
      if (!ptx::elect_one()) continue;
#pragma unroll
      for (int row = 0; row < G::kSliceN; row += G::kBoxN) {
        // A lone CTA's tile has a first row, unless it is a second half.
        if ((G::kMulticast > 1 || G::kHalves) && row >= boxes.weights) continue;
        ptx::load_box<(G::kClusterM > 1), kReadOnce>(stage.b[first_weight() + row], full,
                                                     weights_map(boxes.weights - row), k,
                                                     boxes.n + row, boxes.expert, ranks_b);
      }
      const auto load_tokens = [&](int row) {
        ptx::load_box<(G::kClusterN > 1), false>(stage.a[first_token() + row], full, tokens_map, k,
                                                 boxes.m + row, boxes.group, ranks_a);
      };
      if constexpr (kSeveralBoxes) {
#pragma unroll 1
        for (int row = 0; row < boxes.tokens; row += boxes.token_box_rows) load_tokens(row);
      } else if (G::kMulticast == 1 || boxes.tokens > 0) {
        load_tokens(0);
      }
      full.arrive_expecting(boxes.stage_bytes);
    }
  }
};

}  // namespace dg
