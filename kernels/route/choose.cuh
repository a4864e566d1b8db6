// From one token's logits to its experts and their weights.
#pragma once

#include "common/eight.cuh"
#include "common/fp8.cuh"
#include "ptx/launch.cuh"
#include "route/params.cuh"

namespace dg {

DG_DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DG_DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }

// Keys are ordered as their floats are. 0 lies below them all, and kSpoilt above.
constexpr u32 kSpoilt = 0xffffffff;

DG_DEVICE u32 key_of(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0.0f));  // -0 ties with 0
  return value < infinity() ? bits ^ (int(bits) >> 31 | 0x80000000) : kSpoilt;
}

DG_DEVICE float value_of(u32 key) { return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000)); }

// A thread's kCount values of one row, for experts that lie kStep apart. They are widened only at
// their use, so that several rows' loads are in flight together. A null row gives zeros.
template <int kCount, int kStep>
struct ExpertValues {
  u32 bits[kCount] = {};

  DG_DEVICE void load(const FloatRows& rows, int row, int first, int experts) {
    if (!rows.data) return;
    const u8* const source = rows.at(row, first);
    const bool is_wide = rows.type == FloatType::kFp32;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool exists = first + i * kStep < experts;
      if (exists && is_wide) bits[i] = reinterpret_cast<const u32*>(source)[i * kStep];
      if (exists && !is_wide) bits[i] = reinterpret_cast<const u16*>(source)[i * kStep];
    }
  }

  DG_DEVICE float at(const FloatRows& rows, int i) const {
    return rows.type == FloatType::kFp32 ? __uint_as_float(bits[i]) : widen(rows.type, bits[i]);
  }
};

// What the model adds to logits, and what it adds to scores for the choice alone.
template <int kCount, int kStep>
struct Biases {
  ExpertValues<kCount, kStep> of_logits, of_choice;

  DG_DEVICE void load(const RouteParams& p, int first) {
    of_logits.load(p.bias, 0, first, p.experts);
    of_choice.load(p.choice_bias, 0, first, p.experts);
  }
};

template <int kCount, class Step>
DG_DEVICE void update(float (&values)[kCount], Step step) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = step(values[i], i);
}

// The correctly rounded reciprocal of a positive number, with no branch. It flushes to zero.
DG_DEVICE float reciprocal(float value) {
  float guess;
  value = lesser(value, 0x1p127f);
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(value));
  return fmaf(guess, -fmaf(value, guess, -1.0f), guess);
}

DG_DEVICE float sigmoid_score(float logit) { return reciprocal(1.0f + expf(-logit)); }

// A token's experts, in shared memory. Any threads `clear` it and `enter` the experts, and then one
// warp chooses. Each lane takes kOwn neighbouring places. Experts lie there in their order, so the
// lower lane wins a tie, and each group starts at a lane of its own.
template <int kOwn>
struct Ballot {
  static constexpr int kPlaces = 32 * kOwn;

  alignas(16) u32 keys[kPlaces];
  float scores[kPlaces];

  template <int kClearers>
  DG_DEVICE void clear(int thread) {
#pragma unroll
    for (int i = 0; i < kPlaces; i += kClearers) {
      keys[i + thread] = 0, scores[i + thread] = -infinity();
    }
  }

  // Softmax keeps the order of the logits, so those stand in for its scores until the end.
  template <int kCount, int kStep>
  DG_DEVICE void enter(const RouteParams& p, int first, float (&values)[kCount],
                       const Biases<kCount, kStep>& biases) {
    bool is_sound = true;
    // An infinite product is an overflow or bad input. A given logit of -inf only bars its expert.
    if (p.is_product) update(values, [](float v, int) { return fmaf(v, 0.0f, v); });
    if (p.bias.data) {
      update(values, [&](float v, int i) { return v + biases.of_logits.at(p.bias, i); });
    }
    if (p.logit_type != FloatType::kFp32) {
      update(values, [&](float v, int) { return round_to(p.logit_type, v); });
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      is_sound &= values[i] < infinity() || first + i * kStep >= p.experts;
    }
    if (p.scoring == Scoring::kSigmoid) {
      update(values, [](float v, int) { return sigmoid_score(v); });
    } else if (p.scoring == Scoring::kSqrtSoftplus) {
      update(values, [](float v, int) { return sqrtf(v > 20.0f ? v : log1pf(expf(v))); });
    }
    const u32 gap = (kOwn << p.group_lane_shift) - p.group_size.value;
    u32 places[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int expert = first + i * kStep;
      places[i] = expert + p.group_size.quotient_of(expert) * gap;
      if (expert < p.experts) scores[places[i]] = values[i];
    }
    if (p.choice_bias.data) {
      // `apply_softmax` adds its scores later.
      const bool has_scores = p.scoring != Scoring::kSoftmax;
      update(values, [&](float v, int i) {
        return (has_scores ? v : 0.0f) + biases.of_choice.at(p.choice_bias, i);
      });
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u32 key = is_sound ? key_of(values[i]) : kSpoilt;
      if (first + i * kStep < p.experts) keys[places[i]] = key;
    }
  }

  DG_DEVICE void choose(const RouteParams& p, int token, bool stores) {
    const int lane = ptx::lane();
    int* const index = p.index + (i64(token) * p.columns + lane);
    float* const weight = p.weights + (i64(token) * p.columns + lane);
    const bool is_padding = stores && p.is_padding(token);
    const bool is_softmax = p.scoring == Scoring::kSoftmax;
    const bool needs_all = is_softmax && (!p.renormalizes || p.choice_bias.data);
    if (needs_all) apply_softmax(p);
    u32 own[kOwn];
    read_keys(lane, own);
    sort(own);
    const bool is_spoilt = __any_sync(kAllLanes, own[0] == kSpoilt);
    if (p.groups > 1 && !is_in_best_groups(p, own[0], own[1])) own[0] = 0;
    const int place = best_places(p.top_k, own), group = place / kOwn >> p.group_lane_shift;
    const int expert = place - group * ((kOwn << p.group_lane_shift) - p.group_size.value);
    const bool is_choice = lane < p.top_k;
    float score = scores[place];
    if (is_choice && stores) *index = is_padding ? -1 : is_spoilt ? lane : expert;
    if (is_softmax && !needs_all) score = expf(score - __shfl_sync(kAllLanes, score, 0));
    if (p.renormalizes) score *= reciprocal(sum_of_choices(p, is_choice ? score : 0.0f) + 1e-20f);
    score = is_spoilt ? not_a_number() : score * p.scale;
    if (is_choice && stores) *weight = is_padding ? 0.0f : score;
  }

 private:
  DG_DEVICE void read_keys(int lane, u32 (&own)[kOwn]) const {
#pragma unroll
    for (int i = 0; i < kOwn; i += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(keys + lane * kOwn + i);
      own[i] = four.x, own[i + 1] = four.y, own[i + 2] = four.z, own[i + 3] = four.w;
    }
  }

  DG_DEVICE static float sum_of_choices(const RouteParams& p, float value) {
    return p.top_k <= 8 ? sum_among<8>(value) : sum_among<32>(value);
  }

  DG_DEVICE void apply_softmax(const RouteParams& p) {
    float top = -infinity(), sum = 0.0f;
#pragma unroll 4
    for (int at = ptx::lane(); at < kPlaces; at += 32) top = fmaxf(top, scores[at]);
    top = largest_among<32>(top);
#pragma unroll 4
    for (int at = ptx::lane(); at < kPlaces; at += 32) sum += scores[at] = expf(scores[at] - top);
    const float inverse = reciprocal(sum_among<32>(sum));
#pragma unroll 4
    for (int at = ptx::lane(); at < kPlaces; at += 32) {
      scores[at] *= inverse;
      if (p.choice_bias.data && keys[at]) keys[at] = key_of(scores[at] + value_of(keys[at]));
    }
    __syncwarp();
  }

  // Takes this lane's best two keys. A group counts as its best expert, or with a bias for the
  // choice as the sum of its best two.
  DG_DEVICE static bool is_in_best_groups(const RouteParams& p, u32 best, u32 second) {
    const int lanes = 1 << p.group_lane_shift, first_lane = ptx::lane() & -lanes;
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const u32 other = __shfl_xor_sync(kAllLanes, best, distance);
      second = max(max(second, __shfl_xor_sync(kAllLanes, second, distance)), min(best, other));
      best = max(best, other);
    }
    if (p.choice_bias.data && best) best = key_of(value_of(best) + value_of(second));
    // A group's lanes share its rivals out, and then count those that beat it. Groups that do not
    // exist have the key 0.
    int ahead = 0;
#pragma unroll 1
    for (int first = 0; first < p.groups; first += lanes) {
      const int rival = first + ptx::lane() - first_lane << p.group_lane_shift;
      const u32 key = __shfl_sync(kAllLanes, best, rival);
      const bool beats = rival < 32 && (key > best || (key == best && rival < first_lane));
      ahead += __popc(__ballot_sync(kAllLanes, beats) >> first_lane << 32 - lanes);
    }
    return ahead < p.top_groups;
  }

  // A bitonic network, to falling order.
  DG_DEVICE static void sort(u32 (&own)[kOwn]) {
#pragma unroll
    for (int run = 1; 1 << run <= kOwn; ++run) {
#pragma unroll
      for (int level = run - 1; level >= 0; --level) {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          const int j = i ^ (level == run - 1 ? (1 << run) - 1 : 1 << level);
          const u32 a = own[i], b = own[j];
          if (i < j) own[i] = max(a, b), own[j] = min(a, b);
        }
      }
    }
  }

  // Lane r gets the place of rank r. With each lane's keys sorted, a round is a maximum, a vote and
  // a shift. Only afterwards does each lane look up where its round's key lies.
  DG_DEVICE int best_places(int top_k, u32 (&own)[kOwn]) const {
    const u32 lane = ptx::lane(), lanes_below = (1u << lane) - 1;
    u32 key = 0, holders = 1;
#pragma unroll 2
    for (int rank = 0; rank < top_k; ++rank) {
      const u32 best = __reduce_max_sync(kAllLanes, own[0]);
      const u32 voters = __ballot_sync(kAllLanes, own[0] == best);
      if (own[0] == best && !(voters & lanes_below)) {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) own[i] = i + 1 < kOwn ? own[i + 1] : 0;
      }
      if (lane == rank) key = best, holders = voters;
    }
    const int holder = __ffs(holders) - 1;
    read_keys(holder, own);
    // Ranks that took equal keys from one lane are neighbours.
    const u32 key_before = __shfl_up_sync(kAllLanes, key, 1);
    const int holder_before = __shfl_up_sync(kAllLanes, holder, 1);
    const bool repeats = lane && lane < top_k && key == key_before && holder == holder_before;
    const u32 firsts = __ballot_sync(kAllLanes, !repeats);
    u32 places = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) places |= u32(own[i] == key) << i;
#pragma unroll 1
    for (int rank = lane; !(firsts >> rank & 1); --rank) places &= places - 1;
    return holder * kOwn + max(__ffs(places) - 1, 0);
  }
};

}  // namespace dg
