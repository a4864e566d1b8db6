// The loader that takes the tokens as 16-bit floats. The weights come by TMA, and the scale warps
// quantise the tokens straight into the stages.
//
// Every CTA repeats that work for every tile, so it pays only at a few tokens.
#pragma once

#include "common/fp8.cuh"
#include "gemm/load/tma.cuh"

namespace dg {

// A warp takes a pair of blocks at a time, one with each half of its lanes.
template <class G>
class QuantizingLoader : public TmaLoader<G> {
  using Base = TmaLoader<G>;
  using Position = RingPosition<G::kStages>;
  static constexpr int kLanes = G::kTileK / 8, kBlocksAtOnce = 2 * G::kScaleWarps;

  // Unswapped kernels read a block's scales before they wait for its stage.
  static_assert(G::kSwap && G::kMulticast == 1, "a stage's barrier also covers its tokens' scales");
  // A wait by parity is right only while a warp never skips a whole phase of the ring.
  static_assert(G::kStages > kBlocksAtOnce && G::kScaleStageBlocks % kBlocksAtOnce == 0,
                "a warp's blocks lie at most kStages apart");

 public:
  static constexpr bool kTokensByTma = false;
  static constexpr int kArrivals = Base::kArrivals + kLanes;

  using Base::Base;

  DG_DEVICE void load_in_scale_warps(typename G::Scaling::Shared& scales, const Tile& tile,
                                     int left) {
    const TokenSource& x = G::all_of(this->p).tokens;
    const int first = tile.k.end - left, blocks = min(left, G::kScaleStageBlocks);
    Ring<G::kStages>& ring = this->shared.stage_ring;
    const u32 lane = ptx::fresh_lane(), own = 2 * ptx::uniform(threadIdx.x / 32 % G::kScaleWarps);
    // The values of the first of some tokens, in this lane's block of a pair.
    const auto read = [&](u32 some, int pair) {
      const int block = first + pair + lane / kLanes, col = block * G::kTileK + lane % kLanes * 8;
      const u8* const source = x.data + i64(__ffs(some) - 1) * x.row_bytes + 2ll * col;
      const bool is_inside = some && block < tile.k.end && col < x.k;
      return is_inside ? *reinterpret_cast<const uint4*>(source) : make_uint4(0, 0, 0, 0);
    };
    if (first == tile.k.first) next = read(tokens = G::Scheduler::tokens_of(this->p, tile), own);
#pragma unroll 1
    for (int pair = own; pair < blocks; pair += kBlocksAtOnce) {
      const int block = pair + lane / kLanes;
      const bool has_block = block < blocks;
      ring.wait_empty(ahead(pair));
      ring.wait_empty(ahead(min(pair + 1, blocks - 1)));
      const int slot = ahead(block).slot;
#pragma unroll 1
      for (u32 rest = tokens; rest;) {
        const int token = __ffs(rest) - 1;
        const u32 bits[4] = {next.x, next.y, next.z, next.w};
        rest &= rest - 1;
        next = read(rest ? rest : tokens, rest ? pair : pair + kBlocksAtOnce);
        float values[8], largest = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          values[i] = widen(x.type, u16(bits[i / 2] >> (i % 2 * 16)));
          largest = larger(largest, fabsf(values[i]));
        }
        const float scale = scale_for(largest_among<kLanes>(largest), x.pow2_scales);
        u32 words[2];
        to_fp8(x.type, values, scale, words);
        // TMA's swizzle: a line's number flips that of each of its 16-byte cells.
        u8* const cell = this->shared.stages[slot].a[token] + (lane % kLanes * 8 ^ token % 8 * 16);
        if (has_block) *reinterpret_cast<uint2*>(cell) = make_uint2(words[0], words[1]);
        if (has_block && lane % kLanes == 0) scales.set_token(block, token, scale);
      }
      ptx::fence_for_async_proxy();
      ring.full[slot].arrive_if(has_block);
      __syncwarp();
    }
    this->at = ahead(blocks);
  }

 private:
  u32 tokens;  // of the tile, one bit each
  uint4 next;  // read a step ahead, since a load takes long behind those of the weights

  DG_DEVICE Position ahead(u32 blocks) const {
    const u32 slot = this->at.slot + blocks;
    return {int(slot % G::kStages), int((this->at.phase + slot / G::kStages) % 2)};
  }
};

}  // namespace dg
