// A router: the product of tokens and its weights, and each token's best experts and their shares.
#include "route/choose.cuh"
#include "route/product.cuh"
#include "route/shared.cuh"

namespace dg {

// A pair of experts' logits, summed over the splits in their order.
template <int kPairs>
DG_DEVICE void receive(const RouteParams& p, int token, int pair, float (&sums)[2]) {
  Packet* const first = p.packet<kPairs>(token, 0, pair);
  constexpr int kCount = kSplits<kPairs>;
  Packet packets[kCount];
  u64 differences;
  do {
    differences = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) packets[i].read(first + i * kPairs);
#pragma unroll
    for (int i = 0; i < kCount; ++i) differences |= packets[i].tag ^ p.tag;
  } while (differences);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    sums[0] += __uint_as_float(packets[i].sums), sums[1] += __uint_as_float(packets[i].sums >> 32);
    Packet{}.send(first + i * kPairs);
  }
}

// Adds the splits that route_product.cu wrote, in their order, with 16 loads in flight.
template <int kStep, int kCount>
DG_DEVICE void add_splits(const RouteParams& p, int token, int first, float (&logits)[kCount]) {
  constexpr int kAtOnce = 16 / kCount;
  const i64 split_stride = i64(p.tokens) * p.sum_stride;
  const float* from = p.sums + i64(token) * p.sum_stride + first;
#pragma unroll 1
  for (int left = p.sum_splits; left > 0; left -= kAtOnce) {
    float parts[kAtOnce][kCount] = {};
#pragma unroll
    for (int split = 0; split < kAtOnce; ++split, from += split_stride) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (split < left && first + i * kStep < p.experts) parts[split][i] = from[i * kStep];
      }
    }
    // Or the compiler puts loads behind the first sum. In a team, not every lane gets here.
    if constexpr (kStep == 32) __syncwarp();
#pragma unroll
    for (int split = 0; split < kAtOnce; ++split) {
      update(logits, [&](float sum, int i) { return sum + parts[split][i]; });
    }
  }
}

// `logits` start as zeros.
template <int kStep, int kCount>
DG_DEVICE void load_logits(const RouteParams& p, int token, int first, float (&logits)[kCount]) {
  if (p.is_product) return add_splits<kStep>(p, token, first, logits);
  ExpertValues<kCount, kStep> given;
  given.load(p.x, token, first, p.experts);
  update(logits, [&](float, int i) { return given.at(p.x, i); });
}

template <int kTeam>
DG_DEVICE void sync_team(int team) {
  asm volatile("barrier.sync %0, %1;" ::"r"(team), "n"(kTeam) : "memory");
}

DG_DEVICE void prefetch_biases(const RouteParams& p, int thread) {
  if (const int expert = 8 * thread; expert < p.experts) {
    if (p.bias.data) ptx::prefetch_line(p.bias.at(0, expert));
    if (p.choice_bias.data) ptx::prefetch_line(p.choice_bias.at(0, expert));
  }
}

// A team of warps takes a token, with a pair of experts for each thread. One of them chooses.
template <int kOwn>
DG_DEVICE void choose_in_teams(const RouteParams& p) {
  constexpr int kPairs = 16 * kOwn, kTeam = smaller(kPairs, kThreads), kTeamWarps = kTeam / 32;
  constexpr int kTeams = kTeam == kThreads ? 1 : (kWarps - 1) / kTeamWarps;
  __shared__ Ballot<kOwn> ballots[kWarps / kTeamWarps];
  const int warp = ptx::uniform(threadIdx.x / 32), team = warp / kTeamWarps;
  const int token = (blockIdx.x - p.product_ctas) * kTeams + team, thread = threadIdx.x % kTeam;
  // A spare warp chooses at once from no data, which brings that code into the instruction cache.
  const bool is_spare = team == kTeams;
  if (!is_spare && token >= p.tokens) return;
  Ballot<kOwn>& ballot = ballots[team];
  ballot.clear<kTeam>(thread);
  sync_team<kTeam>(team);
  if (!is_spare) {
    prefetch_biases(p, thread);
    ptx::wait_for_preceding_kernel();
#pragma unroll 1
    for (int pair = thread; 2 * pair < p.experts; pair += kTeam) {
      Biases<2, 1> biases;
      float sums[2] = {};
      biases.load(p, 2 * pair);
      if (p.product_ctas) {
        receive<kPairs>(p, token, pair, sums);
      } else {
        load_logits<1>(p, token, 2 * pair, sums);
      }
      ballot.enter(p, 2 * pair, sums, biases);
      if (kPairs == kTeam) break;
    }
    sync_team<kTeam>(team);
  }
  // Warps 0, 2, 5 and 7, or 0 and 5, have a scheduler each.
  if (warp % kTeamWarps == (kTeamWarps == 2 ? team / 2 : team)) ballot.choose(p, token, !is_spare);
}

// The first CTAs multiply, and never wait for another. The next ones choose as the sums arrive.
// CTAs start in their order, so those that wait cannot keep the others from running. Where the
// logits are given, or an earlier launch made the product, none multiply. The last ones, if any,
// append the shared experts.
template <int kOwn>
DG_DEVICE void multiply_and_choose(const RouteParams& p) {
  // Those that multiply hold the next kernel back until they end. See NOTES.md.
  if (blockIdx.x < p.product_ctas) return ProductTile<16 * kOwn>(p).run();
  ptx::launch_dependents();
  if (blockIdx.x >= p.first_shared_cta) return append_shared_experts<kWarps, 4>(p);
  choose_in_teams<kOwn>(p);
}

constexpr int kLogitWarps = 4;

// For many tokens' logits: a warp takes a token.
template <int kOwn>
DG_DEVICE void choose_in_warps(const RouteParams& p) {
  __shared__ Ballot<kOwn> ballots[kLogitWarps];
  const int warp = ptx::uniform(threadIdx.x / 32), token = blockIdx.x * kLogitWarps + warp;
  ptx::launch_dependents();
  if (blockIdx.x >= p.first_shared_cta) return append_shared_experts<kLogitWarps, 2>(p);
  if (token >= p.tokens) return;
  prefetch_biases(p, threadIdx.x);
  ballots[warp].clear<32>(ptx::lane());
  __syncwarp();
  ptx::wait_for_preceding_kernel();
  constexpr int kAtOnce = smaller(kOwn, 8);
#pragma unroll 1
  for (int first = ptx::lane(); first < 32 * kOwn; first += 32 * kAtOnce) {
    Biases<kAtOnce, 32> biases;
    float logits[kAtOnce] = {};
    biases.load(p, first);
    load_logits<32>(p, token, first, logits);
    ballots[warp].enter(p, first, logits, biases);
  }
  __syncwarp();
  ballots[warp].choose(p, token, true);
}

// Each pair of functions takes up to that many experts.
#define DG_ROUTE(experts)                                                    \
  extern "C" __global__ void __launch_bounds__(kThreads, 2)                  \
      dg_aot_route_##experts(const __grid_constant__ RouteParams p) {        \
    multiply_and_choose<experts / 32>(p);                                    \
  }                                                                          \
  extern "C" __global__ void __launch_bounds__(32 * kLogitWarps)             \
      dg_aot_route_many_##experts(const __grid_constant__ RouteParams p) {   \
    choose_in_warps<experts / 32>(p);                                        \
  }

DG_ROUTE(128)
DG_ROUTE(256)
DG_ROUTE(512)
DG_ROUTE(1024)

}  // namespace dg
