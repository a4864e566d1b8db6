// The warps that fill the slabs: the tile's place, its bias, and both operands' scales.
//
// Scales move word by word, so any strides work and no layout needs a pass of its own.
#pragma once

#include "gemm/scheduler.cuh"

namespace dg {

template <class G>
class ScaleLoader {
  static constexpr int kThreads = 32 * G::kScaleWarps;

 public:
  DG_DEVICE ScaleLoader(const GemmParams& params, const Place<G>& place, SharedStorage<G>& shared)
      : p(params), place(place), shared(shared), scheduler(params, place) {}

  DG_DEVICE void run() {
    if (p.layout != Layout::kBatched) ptx::wait_for_preceding_kernel();
    while (scheduler.next()) {
      prefetch_b();
      ptx::wait_for_preceding_kernel();
#pragma unroll 1
      for (int first = place.first_block; first < place.end_block; first += G::kSlabBlocks) {
        const int blocks = min(G::kSlabBlocks, place.end_block - first);
        Slab<G>& slab = acquire(scheduler.tile);
        copy_b(slab, first, blocks);
        copy_a(slab, first, blocks);
        if (p.bias && first == 0) copy_bias(slab);
        publish();
        shared.first_slab_requested.arrive_if(is_first && ptx::lane() == 0);
        is_first = false;
      }
    }
    acquire(Tile{-1, 0, 0, 0});
    publish();
    ptx::wait_words();
  }

 private:
  const GemmParams& p;
  const Place<G>& place;
  SharedStorage<G>& shared;
  Scheduler<G> scheduler;
  Cursor<G::kSlabs> at;
  bool is_first = true;

  DG_DEVICE static int thread() { return threadIdx.x - (G::kThreads - kThreads); }

  DG_DEVICE Slab<G>& acquire(const Tile& tile) {
    shared.slab_ring.wait_empty(at);
    if (thread() == 0) shared.slabs[at.slot].tile = tile;
    return shared.slabs[at.slot];
  }

  DG_DEVICE void publish() {
    ptx::Barrier& full = shared.slab_ring.full[at.slot];
    full.arrive_after_copies();
    full.arrive();
    at.advance();
  }

  // Granules past the last weight borrow its scale. Their results are never stored.
  DG_DEVICE const float* b_scale(int granule, int block) const {
    const int n = min(scheduler.tile.n + granule * G::kGranule, p.n - 1);
    return p.b_scale.at(scheduler.expert, u32(n) / kScaleBlock, block);
  }

  // The weights' scales are as cold as the weights.
  DG_DEVICE void prefetch_b() const {
    const int block = place.first_block + thread() / 2 * 8;
    if (block < place.end_block) ptx::prefetch_line(b_scale(thread() % 2 * (G::kGranules - 1), block));
  }

  DG_DEVICE void copy_b(Slab<G>& slab, int first, int blocks) const {
#pragma unroll 1
    for (u32 i = thread(); i < G::kGranules * blocks; i += kThreads) {
      const int granule = i % G::kGranules, block = i / G::kGranules;
      ptx::copy_word(&slab.b[block][granule], b_scale(granule, first + block));
    }
  }

  // Neighbouring lanes take neighbouring addresses, whichever way the source lies. Tokens past
  // the end keep stale scales, which reach only their own, unstored, results.
  DG_DEVICE void copy_a(Slab<G>& slab, int first, int blocks) const {
    const Tile& tile = scheduler.tile;
    const int tokens = min(G::kTileM, tile.m_end - tile.m);
#ifndef DG_WORDS
    if (p.a_scale_is_packed && tile.m % 4 == 0) {
      constexpr u32 kCells = G::kTileM / 4;
      const float* source = p.a_scale.data + tile.group * p.a_scale.group_stride + tile.m;
#pragma unroll
      for (u32 i = 0; i < kCells * G::kSlabBlocks; i += kThreads) {
        const int block = (i + thread()) / kCells, token = (i + thread()) % kCells * 4;
        if (block < blocks && token < tokens) {
          ptx::copy_words(&slab.a[block][token],
                          source + (first + block) * p.a_scale.block_stride + token,
                          min(tokens - token, 4));
        }
      }
    } else
#endif
    if (p.a_scale.block_stride < p.a_scale.row_stride) {
      constexpr int kStep = kThreads / G::kSlabBlocks;
      const int block = u32(thread()) % G::kSlabBlocks;
      int token = u32(thread()) / G::kSlabBlocks;
      if (block >= blocks) return;
      const float* source = p.a_scale.at(tile.group, tile.m + token, first + block);
#pragma unroll 1
      for (; token < tokens; token += kStep, source += kStep * p.a_scale.row_stride) {
        ptx::copy_word(&slab.a[block][token], source);
      }
    } else {
      constexpr int kWidth = G::kTileM <= 8 ? 8 : G::kTileM <= 16 ? 16 : 32;
#pragma unroll 1
      for (int block = u32(thread()) / kWidth; block < blocks; block += kThreads / kWidth) {
        const int lane = u32(thread()) % kWidth;
        const float* source = p.a_scale.at(tile.group, tile.m + lane, first + block);
#pragma unroll
        for (int token = 0; token < G::kTileM; token += kWidth) {
          if (token + lane < tokens) ptx::copy_word(&slab.a[block][token + lane], source);
          source += kWidth * p.a_scale.row_stride;
        }
      }
    }
  }

  DG_DEVICE void copy_bias(Slab<G>& slab) const {
#pragma unroll 1
    for (int i = thread(); i < G::kTileN; i += kThreads) {
      const i64 n = min(scheduler.tile.n + i, p.n - 1);
      slab.bias[i ^ 1] = load_one(p.bias_type, p.bias + n * size_of(p.bias_type));
    }
  }
};

}  // namespace dg
