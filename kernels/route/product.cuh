// One CTA's part of the router's product: 16 experts by up to 16 tokens, over one split of K.
//
// It is bound by latency, so each warp loads straight into its registers, all at once. A lane holds
// 8 neighbouring values of K. Any order of K will do, if both operands share it.
#pragma once

#include "common/eight.cuh"
#include "ptx/copy.cuh"
#include "ptx/launch.cuh"
#include "route/params.cuh"

namespace dg {

constexpr int kTileExperts = 16, kTileTokens = 16, kStep = 32;

// Eight values as a sum of kCount vectors of 16-bit floats. Three of BF16 hold any float exactly.
template <int kCount>
struct Terms {
  u32 pairs[kCount][4];

  DG_DEVICE Terms(FloatType type, const Eight& eight) {
    if constexpr (kCount == 1) {
      const uint4 cell = eight.cells[0];
      pairs[0][0] = cell.x, pairs[0][1] = cell.y, pairs[0][2] = cell.z, pairs[0][3] = cell.w;
    } else {
      float rest[8];
      eight.widen(type, rest);
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i) {
        float &low = rest[i % 4 * 2], &high = rest[i % 4 * 2 + 1];
        pairs[i / 4][i % 4] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
        low -= __uint_as_float(__float_as_uint(low) & 0xffff0000);
        high -= __uint_as_float(__float_as_uint(high) & 0xffff0000);
      }
    }
  }
};

template <bool kIsFp16>
DG_DEVICE void multiply(float (&d)[4], const u32 (&even)[4], const u32 (&odd)[4],
                        const u32 (&tokens)[4]) {
#define DG_MMA(type)                                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                           \
      : "r"(even[i]), "r"(odd[i]), "r"(even[i + 1]), "r"(odd[i + 1]), "r"(tokens[i]),            \
        "r"(tokens[i + 1]))
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    if constexpr (kIsFp16) DG_MMA("f16"); else DG_MMA("bf16");
  }
#undef DG_MMA
}

template <int kPairs>
class ProductTile {
 public:
  DG_DEVICE explicit ProductTile(const RouteParams& p) : p(p) {
    const u32 tile = blockIdx.x / kSplits<kPairs>, down = p.expert_tiles.quotient_of(tile);
    split = blockIdx.x % kSplits<kPairs>, first_token = down * kTileTokens;
    first_expert = (tile - down * p.expert_tiles.value) * kTileExperts;
    tokens = min(p.tokens - first_token, kTileTokens);
    first_col = split * p.split_steps * kStep;
    end_col = min(first_col + p.split_steps * kStep, p.k);
  }

  DG_DEVICE void run() {
    constexpr FloatType kBf16 = FloatType::kBf16, kFp16 = FloatType::kFp16;
    const FloatType x = p.x.type, weight = p.weight.type;
    if (x == kBf16 && weight == kBf16) {
      p.split_steps <= 2 * kWarps ? run_as<1, 1, 2>(kBf16, kBf16) : run_as<1, 1, 4>(kBf16, kBf16);
    } else if (x == kFp16 && weight == kFp16) {
      run_as<1, 1, 2, true>(kFp16, kFp16);
    } else if (x == kBf16 && weight == FloatType::kFp32) {
      run_as<1, 3, 2>(kBf16, FloatType::kFp32);
    } else {
      run_as<3, 3, 1>(x, weight);
    }
    send_sums();
  }

 private:
  const RouteParams& p;
  int first_expert, first_token, tokens, split, first_col, end_col;

  // Warps take steps of K in turns, kDepth at a time. A group is 8 tokens.
  template <int kTokenTerms, int kWeightTerms, int kDepth, bool kIsFp16 = false>
  DG_DEVICE void run_as(FloatType x_type, FloatType weight_type) const {
    constexpr int kGroups = kTileTokens / 8, kTurn = kWarps * kStep;
    const int warp = ptx::uniform(threadIdx.x / 32), line = ptx::lane() / 4, part = ptx::lane() % 4;
    const int start = first_col + warp * kStep, own = start + 8 * part;
    const int x_bytes = size_of(x_type), weight_bytes = size_of(weight_type);
    // The instruction's rows `line` and `line + 8` are two neighbouring experts. Reads are clamped
    // to the last expert and token, whose copies reach only sums that are never sent.
    const u8 *experts[2], *x[kGroups];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      experts[i] = p.weight.at(min(first_expert + 2 * line + i, p.experts - 1), own);
    }
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      x[i] = p.x.at(first_token + min(8 * i + line, tokens - 1), own);
    }
    // Weights that the preceding kernel may be writing can go as far as L2 before the wait.
#pragma unroll 1
    for (u32 ahead = 0; own + ahead < end_col && !first_token; ahead += kTurn) {
      ptx::prefetch_line(experts[0] + ahead * weight_bytes);
      ptx::prefetch_line(experts[1] + ahead * weight_bytes);
    }
    float sums[kGroups][4] = {};
    u32 done = 0;
#pragma unroll 1
    do {
      Eight weights[kDepth][2], values[kDepth][kGroups];
      const auto exists = [&](int i) { return own + done + i * kTurn < end_col; };
      // With the waits in here, the addresses are ready by then.
      if (!p.weight_is_constant) ptx::wait_for_preceding_kernel();
#pragma unroll
      for (int i = 0; i < 2 * kDepth; ++i) {
        const u8* const first = experts[i % 2] + done * weight_bytes;
        const int step = i / 2;
        Eight& eight = weights[step][i % 2];
        eight.load_if(exists(step), weight_type, first + step * kTurn * weight_bytes);
      }
      ptx::wait_for_preceding_kernel();
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
#pragma unroll
        for (int j = 0; j < kGroups; ++j) {
          values[i][j].load_if(exists(i), x_type, x[j] + done * x_bytes + i * kTurn * x_bytes);
        }
      }
      __syncwarp();  // or the compiler puts some loads behind the first product
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const Terms<kWeightTerms> a(weight_type, weights[i][0]), b(weight_type, weights[i][1]);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (kWeightTerms > 1 && 8 * group >= tokens) break;
          const Terms<kTokenTerms> c(x_type, values[i][group]);
          // Tensor cores cut their sums off, so a step of several terms starts from zero.
          float fresh[4] = {};
          float(&to)[4] = kWeightTerms > 1 ? fresh : sums[group];
#pragma unroll
          for (int order = kWeightTerms - 1; order >= 0; --order) {
#pragma unroll
            for (int t = 0; t <= order && t < kTokenTerms; ++t) {
              multiply<kIsFp16>(to, a.pairs[order - t], b.pairs[order - t], c.pairs[t]);
            }
          }
#pragma unroll
          for (int v = 0; v < 4 && kWeightTerms > 1; ++v) sums[group][v] += fresh[v];
        }
      }
    } while (start + (done += kDepth * kTurn) < end_col);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const float2 pair = make_float2(sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
      shares()[warp][i / 2 * 8 + 2 * part + i % 2][line] = pair;
    }
  }

  using Share = float2[kTileTokens][kTileExperts / 2 + 2];  // padded against bank conflicts
  DG_DEVICE static Share* shares() {
    __shared__ Share of_warps[kWarps];
    return of_warps;
  }

  DG_DEVICE void send_sums() const {
    const int token = threadIdx.x / 8, pair = threadIdx.x % 8;
    Packet* const to = p.packet<kPairs>(first_token + token, split, first_expert / 2 + pair);
    __syncthreads();
    if (token >= tokens || first_expert + 2 * pair >= p.experts) return;
    float even = 0.0f, odd = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float2 share = shares()[warp][token][pair];
      even += share.x, odd += share.y;
    }
    Packet{__float_as_uint(even) | u64(__float_as_uint(odd)) << 32, p.tag}.send(to);
  }
};

}  // namespace dg
