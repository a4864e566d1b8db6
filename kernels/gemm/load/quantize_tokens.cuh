// The loader that takes the tokens as 16-bit floats. The weights come by TMA, and the scale warps
// quantise the tokens straight into the stages.
//
// Every CTA repeats that work for every tile, so it pays only at a few tokens.
#pragma once

#include "common/fp8.cuh"
#include "gemm/load/tma.cuh"

namespace dg {

// Of a dense GEMM whose `m` fits in one tile. Mirrored in dg_aot/families/linear/spec.py.
struct LinearParams : GemmParams {
  const u8* x;  // contiguous, and aligned to 16 bytes
  int k;
  FloatType x_type;
  int pow2_scales;
};

// A warp takes a pair of blocks at a time, one with each half of its lanes.
template <class G>
class QuantizingLoader : public TmaLoader<G> {
  using Base = TmaLoader<G>;
  using Position = RingPosition<G::kStages>;
  static constexpr int kLanes = kTileK / 8, kBlocksAtOnce = 2 * G::kScaleWarps;

  // Unswapped kernels read a block's scales before they wait for its stage.
  static_assert(G::kSwap && G::kMulticast == 1, "a stage's barrier also covers its tokens' scales");
  // A wait by parity is right only while a warp never skips a whole phase of the ring.
  static_assert(G::kStages > kBlocksAtOnce && G::kScaleStageBlocks % kBlocksAtOnce == 0,
                "a warp's blocks lie at most kStages apart");

 public:
  static constexpr bool kQuantizes = true;
  static constexpr int kArrivals = Base::kArrivals + kLanes;

  using Base::Base;

  // The scale warps call it for each scale stage, whose blocks of K start at `first`.
  DG_DEVICE void load_in_scale_warps(typename G::Recipe::Shared& scales, int first, int blocks) {
    const LinearParams& p = static_cast<const LinearParams&>(this->p);
    Ring<G::kStages>& ring = this->shared.stage_ring;
    const u32 lane = ptx::fresh_lane();
#pragma unroll 1
    for (int pair = 2 * ptx::uniform(threadIdx.x / 32 % G::kScaleWarps); pair < blocks;
         pair += kBlocksAtOnce) {
      const int block = pair + lane / kLanes, col = (first + block) * kTileK + lane % kLanes * 8;
      const bool has_block = block < blocks, is_inside = has_block && col < p.k;
      const u8* source = p.x + 2ll * col;
      uint4 next = read_if(is_inside, source);
      ring.wait_empty(ahead(pair));
      ring.wait_empty(ahead(min(pair + 1, blocks - 1)));
      const int slot = ahead(block).slot;
#pragma unroll 1
      for (int token = 0; token < p.m; ++token) {
        const u32 bits[4] = {next.x, next.y, next.z, next.w};
        next = read_if(is_inside && token + 1 < p.m, source += 2ll * p.k);
        float values[8], largest = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          values[i] = widen(p.x_type, u16(bits[i / 2] >> (i % 2 * 16)));
          largest = larger(largest, fabsf(values[i]));
        }
        const float scale = scale_for(largest_among<kLanes>(largest), p.pow2_scales);
        u32 words[2];
        to_fp8(p.x_type, values, scale, words);
        // TMA's swizzle: a line's number flips that of each of its 16-byte cells.
        u8* const cell = this->shared.stages[slot].a[token] + (lane % kLanes * 8 ^ token % 8 * 16);
        if (has_block) *reinterpret_cast<uint2*>(cell) = make_uint2(words[0], words[1]);
        if (has_block && lane % kLanes == 0) scales.a()[block][token] = scale;
      }
      ptx::fence_for_async_proxy();
      ring.full[slot].arrive_if(has_block);
      __syncwarp();
    }
    this->at = ahead(blocks);
  }

 private:
  DG_DEVICE static uint4 read_if(bool condition, const u8* address) {
    return condition ? *reinterpret_cast<const uint4*>(address) : make_uint4(0, 0, 0, 0);
  }

  DG_DEVICE Position ahead(u32 blocks) const {
    const u32 slot = this->at.slot + blocks;
    return {int(slot % G::kStages), int((this->at.phase + slot / G::kStages) % 2)};
  }
};

}  // namespace dg
