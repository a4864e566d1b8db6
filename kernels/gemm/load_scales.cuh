// The warps that fill the slabs: the tile's place, its bias, and both operands' scales.
//
// Scales can move word by word, so any strides work and no layout needs a pass of its own.
#pragma once

#include "gemm/params.cuh"
#include "gemm/storage.cuh"

namespace dg {

// A thread serves one block of each slab: one granule of the weights, and every few tokens.
template <class G>
class ScaleLoader {
  static constexpr int kThreads = 32 * G::kScaleWarps;
  static constexpr int kPerBlock = kThreads / G::kSlabBlocks;
  static_assert(G::kGranules <= kPerBlock, "each granule needs a thread");

 public:
  DG_DEVICE ScaleLoader(const GemmParams& params, const Place<G>& place, SharedStorage<G>& shared)
      : p(params), place(place), shared(shared) {}

  // Reads of B's scales are clamped to the last row, and tokens past the end keep stale ones; both
  // reach only results that are never stored.
  DG_DEVICE void load_tile(const Tile& tile, int expert) {
    // Neighbouring lanes take neighbouring addresses, whichever way the source lies.
    const bool by_rows = p.a_scale.block_stride < p.a_scale.row_stride;
    const int block = by_rows ? thread() % G::kSlabBlocks : thread() / kPerBlock;
    const int seat = by_rows ? thread() / G::kSlabBlocks : thread() % kPerBlock;
    const bool by_fours = p.a_scale_is_packed && tile.m % 4 == 0;
    const int first_block = place.first_block + block, first_token = by_fours ? 4 * seat : seat;
    const int tokens = min(G::kTileM, tile.m_end - tile.m) - first_token;
    const int weight = min(tile.n + seat * G::kGranule, p.n - 1);
    const float* a = p.a_scale.at(tile.group, tile.m + first_token, first_block);
    const float* b = p.b_scale.at(expert, u32(weight) / kScaleBlock, first_block);
    const int blocks = place.end_block - place.first_block;
    const bool has_granule = seat < G::kGranules;
    // The weights' scales are as cold as the weights.
    if (has_granule && block < blocks) ptx::prefetch_line(b);
    ptx::wait_for_preceding_kernel();
#pragma unroll 1
    for (int left = blocks; left > 0; left -= G::kSlabBlocks) {
      Slab<G>& slab = acquire();
      if (block < left) {
        if (has_granule) ptx::copy_word(&slab.b[block][seat], b);
        float* const scales = &slab.a[block][first_token];
        by_fours ? copy_tokens<4>(scales, a, tokens) : copy_tokens<1>(scales, a, tokens);
      }
      if (left == blocks) describe_tile(slab, tile);
      publish();
      a += G::kSlabBlocks * p.a_scale.block_stride;
      b += G::kSlabBlocks * p.b_scale.block_stride;
    }
  }

  DG_DEVICE void finish() {
    Slab<G>& last = acquire();
    if (thread() == 0) last.tile.group = -1;
    publish();
    ptx::wait_words();
  }

 private:
  const GemmParams& p;
  const Place<G>& place;
  SharedStorage<G>& shared;
  Cursor<G::kSlabs> at;

  DG_DEVICE static u32 thread() { return threadIdx.x % kThreads; }

  template <int kRun>
  DG_DEVICE void copy_tokens(float* destination, const float* source, int tokens) const {
    constexpr int kStep = kRun * kPerBlock;
    int token = 0;
#pragma unroll(kRun)
    for (; token < G::kTileM && token + kRun <= tokens; token += kStep) {
      if constexpr (kRun == 4) {
        ptx::copy_four_words(destination + token, source + token);
      } else {
        ptx::copy_word(destination + token, source);
        source += kStep * p.a_scale.row_stride;
      }
    }
    // The last run may be short, and the tensor may end with it.
#pragma unroll 1
    for (; kRun > 1 && token < tokens; ++token) ptx::copy_word(destination + token, source + token);
  }

  DG_DEVICE void describe_tile(Slab<G>& slab, const Tile& tile) const {
    if (thread() == 0) slab.tile = tile;
    if (!p.bias) return;
#pragma unroll 1
    for (int i = thread(); i < G::kTileN; i += kThreads) {
      const i64 n = min(tile.n + i, p.n - 1);
      slab.bias[i ^ 1] = load_one(p.bias_type, p.bias + n * size_of(p.bias_type));
    }
  }

  DG_DEVICE Slab<G>& acquire() {
    shared.slab_ring.wait_empty(at);
    return shared.slabs[at.slot];
  }

  DG_DEVICE void publish() {
    ptx::Barrier& full = shared.slab_ring.full[at.slot];
    full.arrive_after_copies();
    full.arrive();
    at.advance();
  }
};

}  // namespace dg
