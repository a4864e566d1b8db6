// Adds up the splits of K through distributed shared memory.
//
// Each split is a CTA. Of the math warps with one number, one owns the result, and the others send
// it their accumulators. It adds them in a fixed order, so every run gives the same bits.
//
// Unless the operands are swapped, a token's row decides which warp holds it, and `moe` gives rows
// out in no fixed order. So there the sum runs from the first split to the last, whoever owns it.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
class SplitK {
  static constexpr int kSenders = G::kSplitK - 1;
  static constexpr bool kKeepsOrder = !G::kSwap && G::kSplitK > 2;  // a + b is b + a

 public:
  DG_DEVICE SplitK(const ClusterCoord<G>& cta, SharedStorage<G>& shared, int warp)
      : cta(cta), shared(shared), warp(warp) {}

  DG_DEVICE bool owns() const { return warp % G::kSplitK == cta.split; }

  // The owner frees its inbox only when another tile follows, since after the last one the
  // senders may have exited.
  DG_DEVICE void begin_tile() {
    if (kSenders == 0 || !owns()) return;
    __syncwarp();
    const int split = ptx::lane();
    if (split == cta.split) {
      barrier().arrive_expecting(kSenders * G::kAccumulators * 32 * sizeof(float));
    } else if (split < G::kSplitK) {
      barrier().arrive_at_if(rank_of(split), tiles > 0);
    }
  }

  DG_DEVICE void exchange(Accumulators<G>& acc) {
    if constexpr (kSenders > 0) {
      owns() ? receive(acc) : send(acc);
      ++tiles;
    }
  }

 private:
  const ClusterCoord<G>& cta;
  SharedStorage<G>& shared;
  const int warp;
  int tiles = 0;

  // In the owner it says that the inbox is full; in a sender, that it is free.
  DG_DEVICE ptx::Barrier& barrier() const { return shared.exchange[warp]; }

  DG_DEVICE int rank_of(int split) const {
    return split * G::kMulticast + cta.rank % G::kMulticast;
  }

  DG_DEVICE static float* four(Accumulators<G>& acc, int i) {
    return &acc.values[4 * i / (G::kCols / 2)][4 * i % (G::kCols / 2)];
  }

  DG_DEVICE void send(Accumulators<G>& acc) const {
    const int owner = warp % G::kSplitK, sender = cta.split - (cta.split > owner);
    const u32 inbox =
        ptx::peer_address(shared.inbox.slot(warp, sender) + ptx::lane(), rank_of(owner));
    const u32 full = ptx::peer_address(&barrier(), rank_of(owner));
    barrier().wait((tiles & 1) ^ 1);
#pragma unroll
    for (int i = 0; i < G::kAccumulators / 4; ++i) {
      const float* v = four(acc, i);
      ptx::send_to_peer(inbox + i * 32 * sizeof(float4), full, make_float4(v[1], v[0], v[3], v[2]));
    }
  }

  DG_DEVICE void receive(Accumulators<G>& acc) const {
    constexpr int kUnroll = G::kAccumulators <= 16 ? kSenders : 1;
    barrier().wait(tiles & 1);
    const int earlier = kKeepsOrder && cta.split > 1 ? cta.split : 0;
    if (earlier) add_earlier_splits(acc);
#pragma unroll kUnroll
    for (int sender = earlier; sender < kSenders; ++sender) {
#pragma unroll
      for (int i = 0; i < G::kAccumulators / 4; ++i) add(four(acc, i), received(sender, i));
    }
  }

  // Adds them to each other first.
  DG_DEVICE void add_earlier_splits(Accumulators<G>& acc) const {
    constexpr int kFours = G::kAccumulators / 4, kAtOnce = smaller(kFours, 8);
#pragma unroll
    for (int first = 0; first < kFours; first += kAtOnce) {
      const int count = smaller(kAtOnce, kFours - first);
      float4 sums[kAtOnce];
#pragma unroll
      for (int i = 0; i < count; ++i) sums[i] = received(0, first + i);
#pragma unroll 1
      for (int sender = 1; sender < cta.split; ++sender) {
#pragma unroll
        for (int i = 0; i < count; ++i) {
          const float4 part = received(sender, first + i);
          sums[i].x += part.x, sums[i].y += part.y, sums[i].z += part.z, sums[i].w += part.w;
        }
      }
#pragma unroll
      for (int i = 0; i < count; ++i) add(four(acc, first + i), sums[i]);
    }
  }

  DG_DEVICE float4 received(int sender, int i) const {
    return shared.inbox.slot(warp, sender)[32 * i + ptx::lane()];
  }

  DG_DEVICE static void add(float* values, float4 part) {
    values[1] += part.x, values[0] += part.y, values[3] += part.z, values[2] += part.w;
  }
};

}  // namespace dg
