// The second launch of a mixture of experts at a few tokens: one GEMM, whose K runs through all the
// chosen experts, and so sums them. The prelude defines `Config`.
//
// moe_up.cu lets it start only once all before that has ended. So it reads the routing and the
// weights at once, and waits only for the tokens.
#include "gemm/epilogue/store.cuh"
#include "gemm/formats.cuh"
#include "gemm/load/tma.cuh"
#include "gemm/outline.cuh"
#include "moe/chosen.cuh"

namespace dg {

// Mirrored in dg_aot/ops/moe/params.py. `k_blocks` are those of one expert.
struct DownParams : GemmParams {
  Choices choices;
};

// The splits of K take turns block by block, so that all start with the prefetched experts.
template <class G>
struct ExpertBlock {
  int expert, block;

  // Of this CTA's block number `own`.
  DG_DEVICE ExpertBlock(const GemmParams& p, u32 own) {
    const u32 index = own * G::kSplitK + blockIdx.x % G::kSplitK;
    expert = ChosenExperts::own()[index / p.k_blocks], block = index % p.k_blocks;
  }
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
        request<true>(this->shared.stages[slot].b, slot, own, G::Weights::map_for(p, weights), n);
      };
      const auto request_tokens = [&](int slot) {
        request<false>(this->shared.stages[slot].a, slot, own, tokens_map, 0);
        ring().full[slot].arrive_expecting((p.m + weights) * kLineBytes);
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

  template <bool kIsWeights>
  DG_DEVICE void request(void* place, int slot, ExpertBlock<G> at, const ptx::TensorMap& map,
                         int row) const {
    const ptx::Axes axes = kIsWeights ? this->p.b_axes : this->p.a_axes;
    ptx::load_box<false, kIsWeights>(ptx::shared_address(place), ring().full[slot], map,
                                     at.block * G::kTileK, ptx::place(axes, row, at.expert), 0);
  }
};

template <class G>
struct ChainScales : BlockScales<G> {
  class Copier {
    static constexpr int kPerBlock = 32 * G::kScaleWarps / G::kScaleStageBlocks;
    static_assert(BlockScales<G>::kGranules == 1, "a tile's weights have one scale");

   public:
    DG_DEVICE Copier(const GemmParams& p, const Tile& tile, int, u32 thread)
        : p(p), row(tile.n / kScaleBlock), block(thread / kPerBlock), index(thread % kPerBlock) {
      // The weights' scales are as cold as the weights.
      if (thread < tile.k.end) {
        const ExpertBlock<G> at(p, thread);
        ptx::prefetch_line(p.b_scale.at(at.expert, row, at.block));
      }
    }

    DG_DEVICE void copy(typename BlockScales<G>::Shared& shared, int left) const {
      if (block >= left) return;
      const ExpertBlock<G> at(p, done + block);
      if (index == 0) ptx::copy_word(shared.b[block], p.b_scale.at(at.expert, row, at.block));
#pragma unroll 1
      for (int token = index; token < p.m; token += kPerBlock) {
        ptx::copy_word(&shared.a()[block][token], p.a_scale.at(at.expert, token, at.block));
      }
    }

    DG_DEVICE void advance() { done += G::kScaleStageBlocks; }

   private:
    const GemmParams& p;
    const int row, block, index;
    int done = 0;
  };
};

using Down = Fusion<DownParams, ColumnScheduler, ChainLoader, StoreEpilogue>;

DG_GEMM_KERNEL(Down)

}  // namespace dg
