// Adds up the parts of a split K through distributed shared memory.
//
// Each math warp has a twin in every part's CTA. One of the twins owns the result, and the others
// send it their sums. It adds them in a fixed order, so every run gives the same bits.
#pragma once

#include "gemm/fragments.cuh"

namespace dg {

template <class G>
class SplitK {
  static constexpr int kSenders = G::kSplitK - 1;

 public:
  DG_DEVICE SplitK(const Place<G>& place, SharedStorage<G>& shared, int warp)
      : place(place), shared(shared), warp(warp) {}

  DG_DEVICE bool owns() const { return warp % G::kSplitK == place.part; }

  // The owner frees its inbox only when another tile follows, since after the last one the
  // senders may have exited.
  DG_DEVICE void begin_tile() {
    if (kSenders == 0 || !owns()) return;
    __syncwarp();
    const int part = ptx::lane();
    if (part == place.part) {
      barrier().arrive_expecting(kSenders * G::kWarpValues * 32 * sizeof(float));
    } else if (part < G::kSplitK) {
      barrier().arrive_at_if(rank_of(part), tiles > 0);
    }
  }

  DG_DEVICE void exchange(Sums<G>& sums) {
    if constexpr (kSenders > 0) {
      owns() ? receive(sums) : send(sums);
      ++tiles;
    }
  }

 private:
  const Place<G>& place;
  SharedStorage<G>& shared;
  const int warp;
  int tiles = 0;

  // In the owner it says that the inbox is full; in a sender, that it is free.
  DG_DEVICE ptx::Barrier& barrier() const { return shared.exchange[warp]; }

  DG_DEVICE int rank_of(int part) const {
    return part * G::kMulticast + place.rank % G::kMulticast;
  }

  DG_DEVICE static float* four(Sums<G>& sums, int i) {
    return &sums.values[4 * i / (G::kCols / 2)][4 * i % (G::kCols / 2)];
  }

  DG_DEVICE void send(Sums<G>& sums) const {
    const int owner = warp % G::kSplitK, sender = place.part - (place.part > owner);
    const u32 inbox =
        ptx::peer_address(shared.inbox.slot(warp, sender) + ptx::lane(), rank_of(owner));
    const u32 full = ptx::peer_address(&barrier(), rank_of(owner));
    barrier().wait((tiles & 1) ^ 1);
#pragma unroll
    for (int i = 0; i < G::kWarpValues / 4; ++i) {
      const float* v = four(sums, i);
      ptx::send_to_peer(inbox + i * 32 * sizeof(float4), full, make_float4(v[1], v[0], v[3], v[2]));
    }
  }

  DG_DEVICE void receive(Sums<G>& sums) const {
    constexpr int kUnroll = G::kWarpValues <= 16 ? kSenders : 1;
    barrier().wait(tiles & 1);
#pragma unroll kUnroll
    for (int sender = 0; sender < kSenders; ++sender) {
      const float4* inbox = shared.inbox.slot(warp, sender) + ptx::lane();
#pragma unroll
      for (int i = 0; i < G::kWarpValues / 4; ++i) {
        const float4 part = inbox[32 * i];
        float* values = four(sums, i);
        values[1] += part.x, values[0] += part.y, values[3] += part.z, values[2] += part.w;
      }
    }
  }
};

}  // namespace dg
