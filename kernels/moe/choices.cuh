// What a router gives: each token's experts and their weights. A pair is one token's one choice.
#pragma once

#include "common/types.cuh"

namespace dg {

constexpr int kMostExperts = 1024;

// Mirrored in dg_aot/ops/moe/params.py. Strides count elements.
struct Choices {
  const u8 *index, *weights;
  i64 index_strides[2], weight_strides[2];  // from token to token, and from choice to choice
  int tokens, top_k, experts;
  int index_bytes;
  FloatType weight_type;
  int index_is_flat;  // pairs lie one after the other

  DG_DEVICE int pairs() const { return tokens * top_k; }

  // Out of range for an expert of another rank.
  DG_DEVICE u32 expert_of(u32 token, u32 choice) const {
    return load_index(index, index_bytes, token * index_strides[0] + choice * index_strides[1]);
  }

  template <bool kIsFlat>
  DG_DEVICE u32 expert_of(u32 pair) const {
    return kIsFlat ? load_index(index, index_bytes, pair) : expert_of(pair / top_k, pair % top_k);
  }

  DG_DEVICE float weight_of(u32 token, u32 choice) const {
    const i64 place = token * weight_strides[0] + choice * weight_strides[1];
    return load_one(weight_type, weights + place * size_of(weight_type));
  }
};

}  // namespace dg
