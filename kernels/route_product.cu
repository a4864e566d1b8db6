// The router's product for many tokens, of two operands of one 16-bit type. A CTA takes a tile over
// one split of K, and writes its sums in FP32. The launch of route.cu behind it adds the splits.
#include "common/ring.cuh"
#include "ptx/copy.cuh"
#include "ptx/launch.cuh"
#include "ptx/wgmma.cuh"

namespace dg {

// Mirrored in dg_aot/ops/route/spec.py.
struct RouteProductParams {
  ptx::TensorMap token_map, expert_map;  // their boxes are a block of a tile's rows
  float* sums;                           // [splits, tokens, sum_stride]
  int tokens, sum_stride;                // the latter is the experts, rounded up to 8
  int tile_tokens, tile_experts;         // at most kTileRows; the latter is a multiple of 8
  u32 token_tiles, expert_tiles;
  int blocks, splits;
  int stage_bytes;  // of both boxes
  FloatType type;
};

// Tokens are wgmma's rows, and experts its columns. A block is one swizzled line of each.
constexpr int kTileRows = Config::kTileRows, kBlock = Config::kBlock, kLine = 2 * kBlock;
constexpr int kStages = Config::kStages, kMathWarps = kTileRows / 16, kPrefetchedBlocks = 4;
static_assert(kLine == 128, "the descriptors have that swizzle");

// Rows that a box leaves out keep stale values, which reach only sums that nobody reads.
struct Stage {
  u8 tokens[kTileRows * kLine], experts[kTileRows * kLine];
};

struct Storage {
  Stage stages[kStages];
  Ring<kStages> ring;
};

// Starts `d = rows @ cols.T` over a block. It is `ptx::start_product` for 16-bit floats, whose
// steps also move 32 bytes along K. The last two flags say that no operand is transposed.
#define DG_FLOAT_STEP(type, width, registers, in0, in1, step)                  \
  DG_DESCRIBE("rows", in0, step) DG_DESCRIBE("cols", in1, step)                \
  "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " "      \
  "{" registers "}, rows, cols, " #step " > 0, 1, 1, 0, 0;\n"
#define DG_FLOAT_BLOCK(...)                                                    \
  DG_BEGIN DG_FLOAT_STEP(__VA_ARGS__, 0) DG_FLOAT_STEP(__VA_ARGS__, 1)         \
  DG_FLOAT_STEP(__VA_ARGS__, 2) DG_FLOAT_STEP(__VA_ARGS__, 3) DG_COMMIT
#define DG_START_BLOCK(width, registers, in0, in1, in2, in3, in4, ...)         \
  template <FloatType kType>                                                   \
  DG_DEVICE void start_block(float (&d)[width / 2], u32 rows, u32 cols) {      \
    if constexpr (kType == FloatType::kFp16) {                                 \
      asm volatile(DG_FLOAT_BLOCK("f16", width, registers, in0, in1)           \
                   : __VA_ARGS__ : "r"(rows), "r"(cols) : "memory");           \
    } else {                                                                   \
      asm volatile(DG_FLOAT_BLOCK("bf16", width, registers, in0, in1)          \
                   : __VA_ARGS__ : "r"(rows), "r"(cols) : "memory");           \
    }                                                                          \
  }
DG_WGMMA_WIDTHS(DG_START_BLOCK)

class ProductCta {
 public:
  // Neighbouring CTAs share their tokens, or else their experts.
  DG_DEVICE ProductCta(const RouteProductParams& p, Storage& shared) : p(p), shared(shared) {
    const u32 rest = blockIdx.x / p.expert_tiles;
    first_expert = blockIdx.x % p.expert_tiles * p.tile_experts;
    first_token = rest % p.token_tiles * p.tile_tokens, split = rest / p.token_tiles;
    // The last tile's box moves up, so that TMA is asked for no token outside the tensor.
    box_token = min(first_token, p.tokens - p.tile_tokens);
    first_block = split * p.blocks / p.splits, end_block = (split + 1) * p.blocks / p.splits;
  }

  DG_DEVICE void prefetch() const {
    ptx::prefetch_map(p.token_map), ptx::prefetch_map(p.expert_map);
    if (first_token) return;
    const int end = min(end_block, first_block + kPrefetchedBlocks);
#pragma unroll 1
    for (int block = first_block; block < end; ++block) {
      ptx::prefetch_box(p.expert_map, block * kBlock, {first_expert, 0});
    }
  }

  // TMA fills what lies past K or past the last expert with zeros, and counts those bytes too.
  DG_DEVICE void load() const {
    RingPosition<kStages> at;
#pragma unroll 1
    for (int col = first_block * kBlock; col < end_block * kBlock; col += kBlock, at.advance()) {
      const Stage& stage = shared.stages[at.slot];
      const u32 tokens = ptx::shared_address(stage.tokens);
      const u32 experts = ptx::shared_address(stage.experts);
      ptx::Barrier& full = shared.ring.full[at.slot];
      shared.ring.wait_empty(at);
      if (ptx::elect_one()) {
        full.arrive_expecting(p.stage_bytes);
        ptx::load_box<false, false>(tokens, full, p.token_map, col, {box_token, 0}, 0);
        ptx::load_box<false, false>(experts, full, p.expert_map, col, {first_expert, 0}, 0);
      }
    }
    ptx::launch_dependents();
  }

  // Tensor cores cut their sums off, so each block starts from zero, and is then added.
  template <FloatType kType>
  DG_DEVICE void multiply(int warp) const {
    const Stage& first = shared.stages[0];
    const u32 rows = ptx::uniform(ptx::descriptor_of(first.tokens + warp / 4 * 64 * kLine));
    const u32 cols = ptx::uniform(ptx::descriptor_of(first.experts));
    float sums[kTileRows / 2] = {};
    RingPosition<kStages> at;
#pragma unroll 1
    for (int block = first_block; block < end_block; ++block, at.advance()) {
      const u32 offset = at.slot * (sizeof(Stage) / 16);
      float product[kTileRows / 2];
      shared.ring.wait_full(at);
      start_block<kType>(product, rows + offset, cols + offset);
      ptx::finish_product<0>(product);
      shared.ring.empty[at.slot].arrive();
#pragma unroll
      for (int i = 0; i < kTileRows / 2; ++i) sums[i] += product[i];
    }
    store(warp, sums);
  }

 private:
  const RouteProductParams& p;
  Storage& shared;
  int first_token, box_token, first_expert, split, first_block, end_block;

  // Of every 8 columns, a lane holds two neighbours, in each of two rows that lie 8 apart.
  DG_DEVICE void store(int warp, const float (&sums)[kTileRows / 2]) const {
    const int experts = min(p.tile_experts, p.sum_stride - first_expert);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * warp + 8 * half + ptx::lane() / 4, token = box_token + row;
      if (row >= p.tile_tokens || token < first_token) continue;
      float* const to = p.sums + (i64(split) * p.tokens + token) * p.sum_stride + first_expert +
                        ptx::lane() % 4 * 2;
#pragma unroll
      for (int col = 0; col < kTileRows; col += 8) {
        const float2 pair = make_float2(sums[col / 2 + 2 * half], sums[col / 2 + 2 * half + 1]);
        if (col < experts) *reinterpret_cast<float2*>(to + col) = pair;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * (kMathWarps + 1), 1)
    dg_aot_route_product(const __grid_constant__ RouteProductParams p) {
  static_assert(sizeof(Storage) <= Config::kSmemBytes, "Python plans with another size");
  extern __shared__ __align__(1024) u8 memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  const int warp = ptx::uniform(threadIdx.x / 32);
  const ProductCta cta(p, shared);
  if (warp == 0 && ptx::elect_one()) {
    shared.ring.init_full(1);
    shared.ring.init_empty(32 * kMathWarps);
    ptx::fence_barrier_init();
  }
  if (warp == kMathWarps && ptx::elect_one()) cta.prefetch();
  __syncthreads();
  ptx::wait_for_preceding_kernel();
  if (warp == kMathWarps) {
    cta.load();
  } else if (p.type == FloatType::kFp16) {
    cta.multiply<FloatType::kFp16>(warp);
  } else {
    cta.multiply<FloatType::kBf16>(warp);
  }
}

}  // namespace dg
