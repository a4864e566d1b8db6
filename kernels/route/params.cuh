// What a router's launch takes. All of it is mirrored in dg_aot/ops/route/spec.py.
#pragma once

#include "common/types.cuh"

namespace dg {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

// Into how many parts K is split, by the pairs of experts that a function has places for.
template <int kPairs>
constexpr int kSplits = kPairs <= 64 ? 4 : 8;

enum class Scoring : int { kSoftmax, kSigmoid, kSqrtSoftplus };

// Rows of floats, whose values lie side by side. The stride counts elements.
struct FloatRows {
  const u8* data;
  i64 stride;
  FloatType type;

  DG_DEVICE const u8* at(i64 row, int col) const {
    return data + (row * stride + col) * size_of(type);
  }
};

// Two neighbouring experts' logits over one split of K, on their way from one CTA to another.
//
// The sums and the tag move in one atomic access, so a reader that finds the launch's tag has the
// sums too, with no fence and no counter. The memory needs no preparing: the tag is 64 random bits,
// and the reader wipes it, so that neither a later call nor a graph's next replay finds it there.
struct alignas(16) Packet {
  u64 sums, tag;

  DG_DEVICE void send(Packet* to) const {
    asm volatile("{ .reg .b128 v; mov.b128 v, {%1, %2}; st.relaxed.gpu.global.b128 [%0], v; }"
                 :
                 : "l"(to), "l"(sums), "l"(tag)
                 : "memory");
  }

  DG_DEVICE void read(const Packet* from) {
    asm volatile("{ .reg .b128 v; ld.relaxed.gpu.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
                 : "=l"(sums), "=l"(tag)
                 : "l"(from)
                 : "memory");
  }
};

// Divides a number of up to 2^20 / `value` with no division.
struct Divisor {
  u32 value, inverse;  // the latter is 2^20 / value, rounded up

  DG_DEVICE u32 quotient_of(u32 number) const { return number * inverse >> 20; }
};

struct RouteParams {
  FloatRows x, weight;                       // unless `is_product`, `x` holds the logits
  FloatRows bias, choice_bias, shared_gate;  // one row each, or null
  const bool* padding;                       // one for each token, or null
  int* index;                                // [tokens, columns], as are the weights
  float* weights;
  Packet* packets;  // [tokens, kSplits, pairs], for as many pairs as the function has places
  const float* sums;  // [sum_splits, tokens, sum_stride], if route_product.cu made the product
  u64 tag;
  int sum_splits, sum_stride;
  int tokens, experts, k, top_k;
  int columns, first_shared_cta;  // the shared experts have the columns from `top_k` on
  Divisor expert_tiles;
  int split_steps, product_ctas;
  int weight_is_constant;  // the caller's promise that no kernel ahead writes it
  FloatType logit_type;  // what logits are rounded to
  Scoring scoring;
  int is_product, renormalizes;
  int groups, top_groups;  // there is one group if none is left out
  Divisor group_size;
  int group_lane_shift;  // 2^this lanes share a group
  float scale;

  DG_DEVICE bool is_padding(int token) const { return padding && padding[token]; }

  template <int kPairs>
  DG_DEVICE Packet* packet(u32 token, u32 split, u32 pair) const {
    return packets + ((token * kSplits<kPairs> + split) * kPairs + pair);
  }
};

}  // namespace dg
