// The second launch of a mixture of experts at a few tokens: one GEMM, whose K runs through all the
// chosen experts, and so sums them. The prelude defines `Config`.
//
// moe_up.cu lets it start only once all before that has ended. So it reads the routing and the
// weights at once, and waits only for the tokens.
#include "gemm/epilogue/store.cuh"
#include "gemm/load/tma.cuh"
#include "gemm/outline.cuh"
#include "moe/chain.cuh"

namespace dg {

// Mirrored in dg_aot/ops/moe/params.py. `k_blocks` are those of one expert.
struct DownParams : GemmParams {
  Choices choices;
  const float* bias_sums;  // see moe/down_bias.cuh; null without a bias
};

template <class G>
class ColumnScheduler : public SchedulerBase {
  static_assert(G::kMulticast == 1, "a CTA's rank is its split");

 public:
  static constexpr bool kHasEmptyTiles = true;  // all experts may be those of other ranks

  Tile tile;
  const int expert = 0;

  DG_DEVICE ColumnScheduler(const GemmParams& p, const ClusterCoord<G>& cta)
      : p(p), index(blockIdx.x / G::kClusterSize) {
    ChosenExperts::own().find(G::all_of(p).choices);
    const u32 blocks = ChosenExperts::own().count() * p.k_blocks;
    tile.k = {0, ptx::uniform((blocks + G::kSplitK - 1 - cta.split) / G::kSplitK)};
    tile.group = tile.flags = 0, tile.m = 0, tile.m_end = p.m;
  }

  DG_DEVICE static bool is_static(const GemmParams&) { return true; }
  DG_DEVICE bool is_at_first_tile() const { return index < 2 * p.clusters; }

  DG_DEVICE bool next() {
    const bool is_left = index < ceil_div(p.n, G::kTileN);
    tile.n = index * G::kTileN;
    index += p.clusters;
    return is_left;
  }

 private:
  const GemmParams& p;
  u32 index;
};

template <class G>
class ChainLoader : public TmaLoader<G> {
  static_assert(G::kStages <= 32, "the stages' blocks are among those that the lanes hold");

 public:
  using TmaLoader<G>::TmaLoader;

  DG_DEVICE void load_tile(const Tile& tile, int, bool is_early) {
    const GemmParams& p = this->p;
    const int n = ptx::uniform(tile.n), weights = min(p.n - n, G::kTileN);
    const ptx::TensorMap& tokens_map = p.m < G::kTileM ? p.a_maps.short_box : p.a_maps.full_box;
    if (is_early) wait_for_barrier_init<G>();
#pragma unroll 1
    for (int first = 0; first < tile.k.end; first += 32) {
      const int count = min(tile.k.end - first, 32);
      const ExpertBlock<G> own(p, first + min(ptx::lane(), count - 1));
      // Each lane requests its own block.
      const auto request_weights = [&](int slot) {
        G::Weights::request_block(p, this->shared.stages[slot].b, ring().full[slot], own.expert, n,
                                  weights, own.block);
      };
      const auto request_tokens = [&](int slot) {
        ptx::load_box<false, false>(ptx::shared_address(this->shared.stages[slot].a),
                                    ring().full[slot], tokens_map, own.block * G::kTileK,
                                    ptx::place(p.a_axes, 0, own.expert), 0);
        ring().full[slot].arrive_expecting(p.m * kLineBytes + G::Weights::bytes_of(p, weights));
      };
      const int early = is_early && first == 0 ? min(count, G::kStages) : 0;
      if (ptx::lane() < early) request_weights(ptx::lane());
      __syncwarp();
      ptx::wait_for_preceding_kernel();
      if (ptx::lane() < early) request_tokens(ptx::lane());
      __syncwarp();
      if constexpr (G::kCtasPerSm == 2) ptx::launch_dependents();
      this->at.advance_by(early);
#pragma unroll 1
      for (int i = early; i < count; ++i, this->at.advance()) {
        ring().wait_empty(this->at);
        if (ptx::lane() == i) request_weights(this->at.slot), request_tokens(this->at.slot);
        __syncwarp();
      }
    }
  }

 private:
  DG_DEVICE Ring<G::kStages>& ring() const { return this->shared.stage_ring; }
};

template <class G>
struct BiasedEpilogue : StoreEpilogue<G> {
  using Acc = Accumulators<G>;
  using StoreEpilogue<G>::StoreEpilogue;
  static_assert(G::kSwap && G::kRowBlocks == 1, "a warp has 16 weights of every token");

  DG_DEVICE static Acc read_ahead(const GemmParams& p, const OutputTile& tile) {
    Acc bias = {};
    const float* const sums = G::all_of(p).bias_sums;
    const int first = tile.n + Acc::first_row(threadIdx.x / 32, 0);
#pragma unroll
    for (int i = 0; sums && i < G::kCols / 2; ++i) {
      const int token = min(Acc::col(i), p.m - 1);
      bias.values[0][i] = sums[i64(token) * p.n + min(first + Acc::row(i), p.n - 1)];
    }
    return bias;
  }

  DG_DEVICE void store(Acc& acc, const OutputTile& tile, const Acc& bias, RingPosition<1> at,
                       bool is_last) const {
#pragma unroll
    for (int i = 0; i < G::kCols / 2; ++i) acc.values[0][i] += bias.values[0][i];
    StoreEpilogue<G>::store(acc, tile, {}, at, is_last);
  }
};

using Down = Fusion<DownParams, ColumnScheduler, ChainLoader, BiasedEpilogue>;

DG_GEMM_KERNEL(Down)

}  // namespace dg
