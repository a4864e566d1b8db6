// The first of the two launches of a mixture of experts at a few tokens: routing, quantising, the
// gated GEMM and the router's weights. The prelude defines `Config`.
//
// Each chosen expert gets a row of results for every token: zeros for those that did not choose it,
// and for the others with the router's weight in their scales. moe_down.cu then only has to sum.
#include "gemm/epilogue/gate.cuh"
#include "gemm/load/quantize_tokens.cuh"
#include "gemm/outline.cuh"
#include "moe/chosen.cuh"
#include "moe/down_bias.cuh"

namespace dg {

// The start of the next launch's weights, to keep DRAM busy between the two.
struct NextWeights {
  const u8* data;
  i64 group_bytes;
  u32 bytes;          // of one expert
  u32 bytes_per_cta;  // to prefetch
};

// Mirrored in dg_aot/ops/moe/params.py.
struct UpParams : GemmParams {
  Choices choices;
  TokenSource tokens;
  Gating gating;
  NextWeights down;
  DownBias down_bias;
};

// Lane t gets the weight that token t gives to `expert`.
DG_DEVICE float weights_for(const Choices& choices, int expert) {
  const int token = min(ptx::lane(), choices.tokens - 1);
  float sum = 0.0f;
#pragma unroll 4
  for (int choice = 0; choice < choices.top_k; ++choice) {
    const float weight = choices.weight_of(token, choice);
    sum += choices.expert_of(token, choice) == expert ? weight : 0.0f;
  }
  return token == ptx::lane() ? sum : 0.0f;
}

// A tile is one block of one chosen expert's results. Its group is that expert.
template <class G>
class ChosenScheduler : public SchedulerBase {
 public:
  Tile tile;
  int expert;

  DG_DEVICE ChosenScheduler(const GemmParams& p, const ClusterCoord<G>& cta)
      : p(p), index(blockIdx.x / G::kClusterSize) {
    tile.m = 0, tile.m_end = p.m, tile.flags = 0, tile.k = cta.share_of(p.k_blocks);
  }

  DG_DEVICE static void read_routing(const GemmParams& p) {
    ptx::wait_for_preceding_kernel();
    ChosenExperts::own().find(G::all_of(p).choices);
  }

  DG_DEVICE static u32 tokens_of(const GemmParams& p, const Tile& tile) {
    if (p.m == 1) return 1;
    return __ballot_sync(kAllLanes, weights_for(G::all_of(p).choices, tile.group) != 0.0f);
  }

  DG_DEVICE bool next() {
    const ChosenExperts& chosen = ChosenExperts::own();
    const u32 tiles_n = ceil_div(p.n, G::kTileN), place = index / tiles_n;
    if (__any_sync(kAllLanes, place >= chosen.count())) return false;
    tile.group = expert = chosen[place];
    tile.n = index % tiles_n * G::kTileN;
    index += p.clusters;
    return true;
  }

 private:
  const GemmParams& p;
  u32 index;
};

template <class G, bool kQuantizes = G::kTokenBytes == 1>
struct TokenLoader : QuantizingLoader<G> {
  using QuantizingLoader<G>::QuantizingLoader;
};

// Float tokens come as they are, and every expert gets the same ones.
template <class G>
struct TokenLoader<G, false> : TmaLoader<G> {
  using TmaLoader<G>::TmaLoader;

  DG_DEVICE void load_tile(Tile tile, int expert, bool is_early) {
    tile.group = 0;
    TmaLoader<G>::load_tile(tile, expert, is_early);
  }
};

template <class G>
class UpLoader : public TokenLoader<G> {
  static constexpr u32 kPieceBytes = 4096;

 public:
  using TokenLoader<G>::TokenLoader;

  // Later they would queue behind the experts' weights. The grid shares the tokens' lines.
  DG_DEVICE void prefetch_experts() const {
    if constexpr (UpLoader::kTokensByTma) return;
    const Choices& choices = G::all_of(this->p).choices;
    const TokenSource& x = G::all_of(this->p).tokens;
    const int token = min(ptx::lane(), choices.tokens - 1);
#pragma unroll 1
    for (u32 at = blockIdx.x * 128; at < 2 * x.k; at += gridDim.x * 128) {
      ptx::prefetch_line(x.data + i64(token) * x.row_bytes + at);
    }
  }

  DG_DEVICE void finish() {
    TokenLoader<G>::finish();
    // Any earlier, it would hold this launch's weights up.
    this->shared.stage_ring.wait_full(this->at.previous());
    const NextWeights& down = G::all_of(this->p).down;
    const ChosenExperts& chosen = ChosenExperts::own();
    const u32 per_expert = (down.bytes + kPieceBytes - 1) / kPieceBytes;
    const u32 own = down.bytes_per_cta / kPieceBytes;
#pragma unroll 1
    for (u32 i = ptx::lane(); i < own; i += 32) {
      const u32 piece = blockIdx.x * own + i, start = piece % per_expert * kPieceBytes;
      if (piece / per_expert >= chosen.count()) break;
      const u8* const weights = down.data + chosen[piece / per_expert] * down.group_bytes;
      ptx::prefetch_bytes(weights + start, min(kPieceBytes, down.bytes - start));
    }
  }
};

template <class G>
struct WeighingEpilogue : GateEpilogue<G> {
  using GateEpilogue<G>::GateEpilogue;

  DG_DEVICE static float read_ahead(const GemmParams& p, const OutputTile& tile) {
    return weights_for(G::all_of(p).choices, tile.group);
  }

  // This warp has nothing to store. It brings what the first tile starts with into L1, while loads
  // are still quick, and then sums the next launch's bias.
  DG_DEVICE static void run_store_warp(const GemmParams& p, SharedStorage<G>&) {
    const Choices& choices = G::all_of(p).choices;
    const TokenSource& x = G::all_of(p).tokens;
    const int col = ClusterCoord<G>().share_of(p.k_blocks).first * G::kTileK + 16 * ptx::lane();
    ptx::wait_for_preceding_kernel();
    u32 touched = __float_as_uint(choices.weight_of(min(ptx::lane(), p.m - 1), 0));
#pragma unroll
    for (int token = 0; !G::Loader::kTokensByTma && token < G::kTileM; ++token) {
      const u8* const source = x.data + i64(token) * x.row_bytes + 2ll * col;
      if (token < p.m && col < x.k) touched ^= *reinterpret_cast<const u32*>(source);
    }
    ptx::keep(touched);
    if (G::all_of(p).down_bias.data) G::all_of(p).down_bias.write_sums(choices);
  }
};

using Up = Fusion<UpParams, ChosenScheduler, UpLoader, WeighingEpilogue>;

DG_GEMM_KERNEL(Up)

}  // namespace dg
