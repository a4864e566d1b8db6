// The loader that streams both operands into the stages with TMA, from one warp.
//
// It asks for no row outside an operand. The rows of a stage that it leaves out keep stale values,
// which reach only results that are never stored.
#pragma once

#include "gemm/row_layouts.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
class TmaLoader : public LoaderBase {
 public:
  DG_DEVICE TmaLoader(const GemmParams& p, const ClusterCoord<G>& cta, SharedStorage<G>& shared)
      : p(p), cta(cta), shared(shared) {}

  DG_DEVICE static void prefetch_maps(const GemmParams& p) {
    if (!ptx::elect_one()) return;
    G::Weights::prefetch_maps(p);
    if constexpr (G::Loader::kTokensByTma) {
      if (p.m >= G::kSliceM) ptx::prefetch_map(p.a_maps.full_box);
      if (p.short_rows < G::kSliceM) ptx::prefetch_map(p.a_maps.short_box);
    }
  }

  // The routing cannot be read yet, so this guesses that the first experts all have rows.
  DG_DEVICE void prefetch_experts() const {
    if (!p.prefetch_blocks || (G::Loader::kGathers && threadIdx.x / 32 % 2)) return;
    const u32 cluster = blockIdx.x / G::kClusterSize, tiles_n = ceil_div(p.n, G::kClusterTileN);
    const int n = cluster % tiles_n * G::kClusterTileN + cta.n * G::kTileN;
    prefetch_weights(cluster / tiles_n, n, cta.share_of(p.k_blocks));
  }

  DG_DEVICE void load_tile(const Tile& tile, int expert, bool is_early) {
    constexpr bool kMayLoadEarly = G::Loader::kTokensByTma && !G::kIsPacked && G::kTileM <= 64;
    const bool loads_early = kMayLoadEarly && p.early_blocks;
    // Of the clusters that share weights, the top one fetches them.
    const bool prefetches = !loads_early && tile.m < G::kClusterTileM;
    if (is_early && prefetches) prefetch_weights(expert, tile.n, tile.k);
    const Boxes boxes = boxes_of(tile, expert);
    if (is_early) wait_for_barrier_init<G>();
    // The early loads come last, where the usual way need not jump over their code.
    if (G::Loader::kTokensByTma && !boxes.is_regular()) {
      request_blocks<false, false>(boxes, tile.k);
    } else if (p.weights_are_read_once && !(is_early && loads_early)) {
      request_blocks<true, true>(boxes, tile.k);
    } else if (!p.weights_are_read_once) {
      request_blocks<false, true>(boxes, tile.k);
    } else {
      request_blocks<true, true>(boxes, request_early(boxes, tile.k));
    }
  }

  // Keeps DRAM busy while the preceding kernel drains.
  DG_DEVICE void prefetch_weights(int expert, int n, KRange k) const {
    if (expert < p.groups && ptx::elect_one()) {
      const int end = min(k.end, k.first + p.prefetch_blocks);
#pragma unroll 1
      for (int block = k.first; block < end; ++block) {
        G::Weights::prefetch(p, cta, expert, n, block);
      }
    }
    __syncwarp();
  }

  DG_DEVICE void finish() {
    ptx::launch_dependents();
    // Peers arrive on this CTA's barriers, so it must outlive their last arrival.
    if constexpr (G::kMulticast > 1) {
#pragma unroll 1
      for (int i = 0; i < G::kStages; ++i, at.advance()) shared.stage_ring.wait_empty(at);
    }
  }

 protected:
  const GemmParams& p;
  const ClusterCoord<G>& cta;
  SharedStorage<G>& shared;
  RingPosition<G::kStages> at;

 private:
  // What this CTA requests for each block of a tile: its slice of either operand.
  struct Boxes {
    typename G::Weights::Requests weights;
    int2 tokens_at;
    int tokens;  // none if not positive
    int token_box_rows;
    int stage_bytes;  // what the whole cluster delivers to each of its CTAs

    // One box of tokens, and some weights.
    DG_DEVICE bool is_regular() const {
      return u32(tokens - 1) < token_box_rows && !weights.is_empty();
    }
  };

  DG_DEVICE Boxes boxes_of(const Tile& tile, int expert) const {
    using ptx::uniform;
    const u32 wanted = G::Loader::kTokensByTma ? min(max(tile.m_end - tile.m, 0), G::kTileM) : 0;
    const int rest = wanted % G::kSliceM, whole = wanted - rest;
    // Short boxes cover the last slice's tokens, unless a full one does it with fewer requests and
    // inside the tensor. Only the grouped layout ever needs more than one.
    // Tiles that share their tokens evenly are seldom full, and would waste too much.
    const int most = evens_out<G>(p) ? 3 * p.short_rows : p.short_rows;
    int covered = rest > most && tile.m + whole + G::kSliceM <= p.m ? G::kSliceM : 0;
#pragma unroll 1
    while (covered < rest) covered += p.short_rows;
    const int tokens = uniform(whole + min(covered, G::kSliceM));
    const int rows = uniform(G::weights_of(p.n, tile));
    const int own_tokens = min(tokens - cta.first_token(), G::kSliceM);
    const int2 at = uniform(ptx::place(p.a_axes, tile.m + cta.first_token(), tile.group));
    const int box_rows = own_tokens == G::kSliceM ? G::kSliceM : p.short_rows;
    const auto weights = G::Weights::requests_for(p, cta, expert, tile.n, rows);
    return {weights, at, own_tokens, box_rows, tokens * kLineBytes + weights.bytes};
  }

  // The cluster's CTAs that share this one's weights.
  DG_DEVICE u16 ranks_of_weights() const {
    return ((1 << G::kClusterM) - 1) << (cta.split * G::kMulticast + cta.n * G::kClusterM);
  }

  // Those that share its tokens.
  DG_DEVICE u16 ranks_of_tokens() const {
    u16 ranks = 0;
#pragma unroll
    for (int n = 0; n < G::kClusterN; ++n) {
      ranks |= 1 << (cta.split * G::kMulticast + n * G::kClusterM + cta.m);
    }
    return ranks;
  }

  DG_DEVICE const ptx::TensorMap& map_of_tokens(const Boxes& boxes) const {
    return boxes.token_box_rows < G::kSliceM ? p.a_maps.short_box : p.a_maps.full_box;
  }

  // Fills the ring's first stages: with constant weights while the preceding kernel runs, and then
  // with their tokens. Returns the blocks that are left. These loops are apart, since a branch
  // would slow that of `request_blocks`.
  DG_DEVICE KRange request_early(const Boxes& boxes, KRange range) {
    const int blocks = min(p.early_blocks, range.blocks());
    const u32 first = range.first * G::kTileK, end = first + blocks * G::kTileK;
    u32 stage = ptx::shared_address(shared.stages), k = first;
    ptx::Barrier* full = shared.stage_ring.full;
#pragma unroll 1
    do {
      if (ptx::elect_one()) {
        boxes.weights.template start<true, true>(p, cta, stage, *full, k, ranks_of_weights());
      }
      stage += sizeof(Stage<G>), ++full;
    } while ((k += G::kTileK) != end);
    const ptx::TensorMap& map = map_of_tokens(boxes);
    u32 to = ptx::shared_address(shared.stages) + cta.first_token() * kLineBytes;
    full = shared.stage_ring.full, k = first;
    ptx::wait_for_preceding_kernel();
#pragma unroll 1
    do {
      if (ptx::elect_one()) {
        ptx::load_box<(G::kClusterN > 1), false>(to, *full, map, k, boxes.tokens_at,
                                                 ranks_of_tokens());
        full->arrive_expecting(boxes.stage_bytes);
      }
      to += sizeof(Stage<G>), ++full;
    } while ((k += G::kTileK) != end);
    at.advance_by(blocks);
    ptx::launch_dependents();  // so that the next GEMM's CTAs are waiting when an SM comes free
    return {range.first + blocks, range.end};
  }

  // Small tiles wait for the inner loop, so it only increments, and stops at the ring's end.
  // The whole warp runs it, because the compiler gives up uniform registers after a loop that one
  // lane runs.
  template <bool kReadOnce, bool kRegular>
  DG_DEVICE void request_blocks(const Boxes& boxes, KRange range) {
    const u16 ranks_a = ranks_of_tokens(), ranks_b = ranks_of_weights();
    const ptx::TensorMap& tokens_map = map_of_tokens(boxes);
    const bool uses_tma = !G::Loader::kGathers || ptx::uniform(threadIdx.x / 32 % 2) == 0;
    u32 k = range.first * G::kTileK;
#pragma unroll 1
    for (int left = range.blocks(); left > 0;) {
      const int count = min(left, G::kStages - at.slot);
      const u32 end = k + count * G::kTileK;
      u32 stage = ptx::shared_address(&shared.stages[at.slot]);
      ptx::Barrier* full = &shared.stage_ring.full[at.slot];
      // As late as can be, so that nothing is left to fetch or compute when it returns.
      ptx::wait_for_preceding_kernel();
#pragma unroll 1
      do {
        Ring<G::kStages>::wait_empty(full, at.phase);
        if (uses_tma && ptx::elect_one()) {
          boxes.weights.template start<kReadOnce, kRegular>(p, cta, stage, *full, k, ranks_b);
#pragma unroll 1
          for (int row = 0; G::Loader::kTokensByTma && (kRegular || row < boxes.tokens);
               row += boxes.token_box_rows) {
            const u32 to = stage + (cta.first_token() + row) * kLineBytes;
            const int2 step = ptx::place(p.a_axes, row, 0);
            const int2 at = {boxes.tokens_at.x + step.x, boxes.tokens_at.y + step.y};
            ptx::load_box<(G::kClusterN > 1), false>(to, *full, tokens_map, k, at, ranks_a);
            if (kRegular) break;
          }
          full->arrive_expecting(boxes.stage_bytes);
        }
        static_cast<typename G::Loader*>(this)->load_beside_tma(stage, *full, k);
        stage += sizeof(Stage<G>), ++full;
      } while ((k += G::kTileK) != end);
      left -= count;
      at.advance_by(count);
      // Only a CTA that takes half an SM leaves room for the next kernel to start beside it.
      if constexpr (G::kCtasPerSm == 2) ptx::launch_dependents();
    }
  }
};

}  // namespace dg
