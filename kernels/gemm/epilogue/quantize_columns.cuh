// Quantises and stores a gated kernel's results, where the operands are swapped.
#pragma once

#include "gemm/epilogue/store_columns.cuh"

namespace dg {

// Where tokens lie along wgmma's columns, a token's block is spread over all eight warps, and with
// K split over the cluster. Each warp tells every CTA its maxima.
//
// It works in runs of 32 tokens, and leaves out those that a tile lacks.
template <class G>
class QuantizeColumns : public GatedColumns<G> {
  using Acc = Accumulators<G>;
  // Two of them, since a warp may be a tile ahead of another.
  using Maxima = float[G::kMathWarps][G::kTileM];
  // A wide tile takes fewer instructions, on ways that have more latency.
  static constexpr bool kIsWide = G::kTileM >= 64 && G::kSplitK == 1;
  static constexpr int kRunBytes = 32 * 16;
  static_assert(G::kStoringWarps * (G::kStagingBytes - kIsWide * kRunBytes) >= 2 * sizeof(Maxima),
                "they must fit");

 public:
  using GatedColumns<G>::kResults, GatedColumns<G>::lacks;

  template <class Factors>
  DG_DEVICE static void store(const GemmParams& p, SharedStorage<G>& shared, int warp,
                              float (&results)[kResults], float (&)[4],
                              const OutputTile& tile, Factors factors, RingPosition<2> at) {
    const Gating& gating = G::all_of(p).gating;
    const u32 lane = ptx::fresh_lane();
    const int col = tile.n / 2 + Acc::first_row(warp, 0);
    const bool is_inside = col < p.n / 2;
    Maxima* const both = reinterpret_cast<Maxima*>(shared.staging);
    Maxima& maxima = both[at.slot];
    ptx::Barrier& full = shared.staging_ring.full[at.slot];
    if (G::kSplitK > 1 && warp < G::kSplitK && lane == 0) full.arrive_expecting(sizeof(Maxima));
#pragma unroll
    for (int first = 0; first < G::kTileM; first += 32) {
      if (lacks(first / 2, tile)) continue;
      share_maxima(results, first, is_inside, maxima[warp], full);
    }
    if (G::kSplitK == 1) full.arrive();
    full.wait(at.phase);
    u8* const out = p.out + tile.group * p.out_group_bytes + tile.m * p.out_row_bytes + col;
    const int tokens = min(tile.m_end - tile.m, G::kTileM);
    // Each lane works out the scale of one token in 32.
#pragma unroll
    for (int first = 0; first < G::kTileM; first += 32) {
      if (lacks(first / 2, tile)) continue;
      const int own = min(first + int(lane), G::kTileM - 1);
      float largest = 0.0f;
#pragma unroll
      for (int other = 0; other < G::kMathWarps; ++other) {
        largest = larger(largest, maxima[other][own]);
      }
      const float scale = scale_for(largest, gating.pow2_scales), inverse = 1.0f / scale;
      const u32 stale = stale_tokens(factors);
      const bool has_token = first + lane < tokens;
      if (warp == 0 && has_token) gating.scale_at(tile, tile.m + own) = weigh(factors, scale);
      u32 matrices[4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (first + 4 * i >= G::kTileM) continue;
        const int at = first / 2 + i / 2 * 4 + i % 2, token = Acc::col(at, lane);
        const float by = __shfl_sync(kAllLanes, inverse, token % 32);
        u32 two = fp8_pair(results[at] * by, results[at + 2] * by);
        if constexpr (kIsWide) {
          matrices[i / 2] |= two << i % 2 * 16;
        } else {
          two = stale >> token % 32 & 1 ? 0 : by == kTopInverse ? at_most_240(two) : two;
          u8* const address = out + lane / 4 + token * int(p.out_row_bytes);
          if (is_inside && token < tokens) address[0] = u8(two), address[8] = u8(two >> 8);
        }
      }
      if constexpr (kIsWide) {
        uint4 cell = own_cell(reinterpret_cast<u8*>(both + 2) + warp * kRunBytes, matrices);
        if (inverse == kTopInverse) {
          cell.x = at_most_240(cell.x), cell.y = at_most_240(cell.y);
          cell.z = at_most_240(cell.z), cell.w = at_most_240(cell.w);
        }
        if (is_inside && has_token) *reinterpret_cast<uint4*>(out + own * p.out_row_bytes) = cell;
      }
    }
  }

 private:
  // Finds the warp's maximum for each of 32 tokens. Eight lanes hold each token's values.
  DG_DEVICE static void share_maxima(const float (&results)[kResults], int first, bool is_inside,
                                     float* maxima, ptx::Barrier& full) {
    const u32 lane = ptx::fresh_lane();
    const int count = smaller(32, G::kTileM - first) / 4;
    float own[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* const v = &results[first / 2 + i / 2 * 4 + i % 2];
      if (i < count) own[i] = larger(fabsf(v[0]), fabsf(v[2]));
    }
    if constexpr (kIsWide) {
      // At each step a lane hands half of its tokens to its partner, and takes the other half.
#pragma unroll
      for (int step = 0; step < 3; ++step) {
        const int half = 4 >> step;
        const bool is_upper = lane & 4 * half;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i >= half) continue;
          const float given = is_upper ? own[i] : own[i + half];
          const float kept = is_upper ? own[i + half] : own[i];
          own[i] = larger(kept, __shfl_xor_sync(kAllLanes, given, 4 * half));
        }
      }
      const int token = first + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
      if (first + 32 <= G::kTileM || token < G::kTileM) maxima[token] = is_inside ? own[0] : 0.0f;
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i < count) own[i] = largest_among<8, 4>(is_inside ? own[i] : 0.0f);
      }
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        float2* const place = reinterpret_cast<float2*>(maxima + first + 4 * i) + lane % 4;
        if (i < count) share(place, full, make_float2(own[i], own[i + 1]), lane / 4);
      }
    }
  }

  // Eight lanes hold the same values, and each serves one CTA.
  DG_DEVICE static void share(float2* place, ptx::Barrier& full, float2 values, int rank) {
    static_assert(G::kMulticast == 1, "a CTA's rank is its split");
    if (rank >= G::kSplitK) return;
    if constexpr (G::kSplitK == 1) {
      *place = values;
    } else {
      ptx::send_to_peer(ptx::peer_address(place, rank), ptx::peer_address(&full, rank), values);
    }
  }

  // Transposes a run, so that each lane gets the warp's 16 results of one token.
  DG_DEVICE static uint4 own_cell(u8* staging, const u32 (&matrices)[4]) {
    u8* const place = staging + 16 * ptx::fresh_lane();
    __syncwarp();
    ptx::store_matrices<true>(place, matrices);
    __syncwarp();
    // The results of the first eight rows alternate with those of the second.
    const uint4 v = *reinterpret_cast<const uint4*>(place);
    return {__byte_perm(v.x, v.y, 0x6420), __byte_perm(v.z, v.w, 0x6420),
            __byte_perm(v.x, v.y, 0x7531), __byte_perm(v.z, v.w, 0x7531)};
  }

  // With factors, lane t holds token t's. Where that is 0, the token's row of the stages was stale.
  DG_DEVICE static u32 stale_tokens(Nothing) { return 0; }
  DG_DEVICE static u32 stale_tokens(float factor) { return __ballot_sync(kAllLanes, !factor); }
  DG_DEVICE static float weigh(Nothing, float scale) { return scale; }
  DG_DEVICE static float weigh(float factor, float scale) { return factor ? scale * factor : 0.0f; }
};

}  // namespace dg
