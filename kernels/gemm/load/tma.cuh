// The loader that streams both operands into the stages with TMA, from one warp.
//
// It asks for no row outside an operand. The rows of a stage that it leaves out keep stale values,
// which reach only results that are never stored.
#pragma once

#include "gemm/params.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
class TmaLoader {
 public:
  // A loader that derives from this one may bring the tokens itself, in one of the two hooks.
  static constexpr bool kTokensByTma = true, kGathers = false;
  static constexpr int kArrivals = 1;  // on a stage's full barrier

  // For each scale stage, with the blocks that the tile has left.
  template <class Scales>
  DG_DEVICE void load_in_scale_warps(Scales&, const Tile&, int left) {}
  // For each stage. With kGathers a second warp runs this loader, for this hook alone.
  DG_DEVICE void load_beside_tma(u32 stage, ptx::Barrier& full, int k) {}

  DG_DEVICE TmaLoader(const GemmParams& p, const ClusterCoord<G>& cta, SharedStorage<G>& shared)
      : p(p), cta(cta), shared(shared) {}

  DG_DEVICE static void prefetch_maps(const GemmParams& p) {
    if (!ptx::elect_one()) return;
    const int rows = rows_from(p, 0, 0);
    if (rows >= G::kBoxN) ptx::prefetch_map(p.b_maps.full_box);
    if constexpr (G::Loader::kTokensByTma) {
      if (p.m >= G::kSliceM) ptx::prefetch_map(p.a_maps.full_box);
      if (p.short_rows < G::kSliceM) ptx::prefetch_map(p.a_maps.short_box);
    }
    if (u32(rows) % G::kBoxN) ptx::prefetch_map(p.b_maps.short_box);
  }

  // The routing cannot be read yet, so this guesses that the first experts all have rows.
  DG_DEVICE void prefetch_experts() const {
    if (!p.prefetch_blocks || (G::Loader::kGathers && threadIdx.x / 32 % 2)) return;
    const u32 cluster = blockIdx.x / G::kClusterSize, tiles_n = ceil_div(p.n, G::kClusterTileN);
    const int n = cluster % tiles_n * G::kClusterTileN + cta.n * G::kTileN;
    prefetch_weights(cluster / tiles_n, n, cta.share_of(p.k_blocks));
  }

  DG_DEVICE void load_tile(const Tile& tile, int expert, bool is_early) {
    // Of the clusters that share weights, the top one fetches them.
    if (is_early && tile.m < G::kClusterTileM) prefetch_weights(expert, tile.n, tile.k);
    const Boxes boxes = boxes_of(tile, expert);
    if (is_early) wait_for_barrier_init<G>();
    if (G::Loader::kTokensByTma && !boxes.is_regular()) {
      request_blocks<false, false>(boxes, tile.k);
    } else if (p.weights_are_read_once) {
      request_blocks<true, true>(boxes, tile.k);
    } else {
      request_blocks<false, true>(boxes, tile.k);
    }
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

  // The map for a box of weights that has `rows` rows left to load.
  DG_DEVICE const ptx::TensorMap& weights_map(int rows) const {
    return rows < G::kBoxN ? p.b_maps.short_box : p.b_maps.full_box;
  }

 private:
  // What this CTA requests for each block of a tile: its slice of either operand.
  struct Boxes {
    int2 tokens_at, weights_at[G::kBoxesN];  // where the slices' boxes start
    int tokens, weights;  // their rows, of one box if gated; none if not positive
    int token_box_rows;
    int stage_bytes;  // what the whole cluster delivers to each of its CTAs

    // One box of tokens, and at least one of weights.
    DG_DEVICE bool is_regular() const { return u32(tokens - 1) < token_box_rows && weights > 0; }
  };

  DG_DEVICE int first_token() const { return cta.n * G::kSliceM; }
  DG_DEVICE int first_weight() const { return cta.m * G::kSliceN; }

  // The rows of `b` from `offset` into a tile to the end, or to the end of a gated kernel's half.
  DG_DEVICE static int rows_from(const GemmParams& p, int n, int offset) {
    return G::kGated ? (p.n - n) / 2 : p.n - n - offset;
  }

  DG_DEVICE Boxes boxes_of(const Tile& tile, int expert) const {
    using ptx::uniform;
    const u32 wanted = G::Loader::kTokensByTma ? min(max(tile.m_end - tile.m, 0), G::kTileM) : 0;
    const int rest = wanted % G::kSliceM, whole = wanted - rest;
    // Short boxes cover the last slice's tokens, unless a full one does it with fewer requests and
    // inside the tensor. Only the grouped layout ever needs more than one.
    int covered = rest > p.short_rows && tile.m + whole + G::kSliceM <= p.m ? G::kSliceM : 0;
#pragma unroll 1
    while (covered < rest) covered += p.short_rows;
    const int tokens = uniform(whole + min(covered, G::kSliceM));
    const int width = !G::kGated && tile.is_subtile() ? G::kSubtileN : G::kTileN;
    const int weights = uniform(min(max(p.n - tile.n, 0), width));
    const int own_tokens = min(tokens - first_token(), G::kSliceM);
    const bool is_full = own_tokens == G::kSliceM;
    Boxes boxes = {uniform(ptx::place(p.a_axes, tile.m + first_token(), tile.group)),
                   {},
                   own_tokens,
                   G::kGated ? weights / 2 : weights - first_weight(),
                   is_full ? G::kSliceM : p.short_rows,
                   (tokens + weights) * kTileK};
#pragma unroll
    for (int box = 0; box < G::kBoxesN; ++box) {
      const int row = G::weight_row(p.n, tile.n, first_weight() + box * G::kBoxN);
      boxes.weights_at[box] = uniform(ptx::place(p.b_axes, row, expert));
    }
    return boxes;
  }

  // Keeps DRAM busy while the preceding kernel drains.
  DG_DEVICE void prefetch_weights(int expert, int n, KRange k) const {
    if (expert < p.groups && ptx::elect_one()) {
      const int end = min(k.end, k.first + p.prefetch_blocks);
#pragma unroll 1
      for (int block = k.first; block < end; ++block) {
#pragma unroll
        for (int box = 0; box < G::kBoxesN; ++box) {
          const int offset = first_weight() + box * G::kBoxN, rows = rows_from(p, n, offset);
          const int row = G::weight_row(p.n, n, offset);
          const int2 at = ptx::place(p.b_axes, row, expert);
          if (rows > 0) ptx::prefetch_box(weights_map(rows), block * kTileK, at);
        }
      }
    }
    __syncwarp();
  }

  // Small tiles wait for the inner loop, so it only increments, and stops at the ring's end.
  // The whole warp runs it, because the compiler gives up uniform registers after a loop that one
  // lane runs.
  template <bool kReadOnce, bool kRegular>
  DG_DEVICE void request_blocks(const Boxes& boxes, KRange range) {
    const int base = cta.split * G::kMulticast;
    u16 ranks_a = 0;
#pragma unroll
    for (int n = 0; n < G::kClusterN; ++n) ranks_a |= 1 << (base + n * G::kClusterM + cta.m);
    const u16 ranks_b = ((1 << G::kClusterM) - 1) << (base + cta.n * G::kClusterM);
    const bool is_short = boxes.token_box_rows < G::kSliceM;
    const ptx::TensorMap& tokens_map = is_short ? p.a_maps.short_box : p.a_maps.full_box;
    const bool uses_tma = !G::Loader::kGathers || ptx::uniform(threadIdx.x / 32 % 2) == 0;
    u32 k = range.first * kTileK;
#pragma unroll 1
    for (int left = range.blocks(); left > 0;) {
      const int count = min(left, G::kStages - at.slot);
      const u32 end = k + count * kTileK;
      u32 stage = ptx::shared_address(&shared.stages[at.slot]);
      ptx::Barrier* full = &shared.stage_ring.full[at.slot];
      // As late as can be, so that nothing is left to fetch or compute when it returns.
      ptx::wait_for_preceding_kernel();
#pragma unroll 1
      do {
        Ring<G::kStages>::wait_empty(full, at.phase);
        if (uses_tma && ptx::elect_one()) {
#pragma unroll
          for (int box = 0; box < G::kBoxesN; ++box) {
            const int row = box * G::kBoxN, rows = boxes.weights - (G::kGated ? 0 : row);
            if (!G::kGated && (box > 0 || !kRegular) && rows <= 0) continue;
            ptx::load_box<(G::kClusterM > 1), kReadOnce>(
                stage + (G::kTileM + first_weight() + row) * kTileK, *full, weights_map(rows), k,
                boxes.weights_at[box], ranks_b);
          }
#pragma unroll 1
          for (int row = 0; G::Loader::kTokensByTma && (kRegular || row < boxes.tokens);
               row += boxes.token_box_rows) {
            const int2 step = ptx::place(p.a_axes, row, 0);
            const int2 at = {boxes.tokens_at.x + step.x, boxes.tokens_at.y + step.y};
            ptx::load_box<(G::kClusterN > 1), false>(stage + (first_token() + row) * kTileK,
                                                     *full, tokens_map, k, at, ranks_a);
            if (kRegular) break;
          }
          full->arrive_expecting(boxes.stage_bytes);
        }
        static_cast<typename G::Loader*>(this)->load_beside_tma(stage, *full, k);
        stage += sizeof(Stage<G>), ++full;
      } while ((k += kTileK) != end);
      left -= count;
      at.advance_by(count);
      // Only a CTA that takes half an SM leaves room for the next kernel to start beside it.
      if constexpr (G::kCtasPerSm == 2) ptx::launch_dependents();
    }
  }
};

}  // namespace dg
