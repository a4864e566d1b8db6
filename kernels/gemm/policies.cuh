// The contract between the GEMM's outline and its five policies.
//
// A format brings two, `Weights` and `Scaling`. A fusion brings three, `Scheduler`, `Loader` and
// `Epilogue`, and the kernel's argument. Any format goes with any fusion.
//
// A policy is a template over the kernel's type `G`. It derives from its base here, which holds the
// defaults, and it must define what the base's comment lists. A whole warp makes every call.
#pragma once

#include "common/ring.cuh"
#include "gemm/params.cuh"
#include "gemm/tile.cuh"

namespace dg {

// How the weights lie in memory and in a stage, how they are decoded, and which instruction
// multiplies them. It defines:
//   Stage       one block of K of a tile's weights, in shared memory
//   Requests    made by `requests_for(p, cta, expert, n, rows)`, in the operand warp. It has
//               `bytes`, which the cluster's CTAs deliver to each stage together, `is_empty()`,
//               and `start<kReadOnce, kRegular>(...)`, with which one lane requests a block
//   prefetch(p, cta, expert, n, block), which brings a block into L2, from one lane
//   request_block(p, stage, full, expert, n, rows, block) and bytes_of(p, rows), for a loader
//               whose lanes each request a block of their own
//   Multiplier  a math warp's state, whose `start<kSlices>(product, slot, step)` starts one product
// With the config's kIsPacked, the math threads read the stage themselves, as weights/fragments.cuh
// says. Each of them then frees it, and not one for its warp.
struct WeightsBase {
  // What the row's scale lacks, for the first and the second 8 of a warp's 16 rows.
  DG_DEVICE static constexpr float row_factor(int half) { return 1.0f; }

  // Called by one lane, before any other call.
  DG_DEVICE static void prefetch_maps(const GemmParams&) {}
};

// Which scale applies to which value. It defines:
//   Shared    what a scale stage holds
//   Copier    a scale warp's thread for one tile, made from `(p, tile, expert, thread)`. Its
//             `copy(shared, left)` starts the copies into one stage, and `advance()` moves on
//   Fragment  a math thread's scales for one product, with `load(shared, block, warp, step)` and
//             `promote(step, value, product, sum)`
// One that serves a loader which quantises also has `Shared::set_token(block, token, scale)`.
struct ScalingBase {
  // If not, the tensor cores sum all of K. There is then no `Fragment`, and
  // `apply(shared, sums, acc, warp)` scales those sums into the accumulators.
  static constexpr bool kPromotes = true;
  // A block of K is this many products, each with scales of its own.
  static constexpr int kSlices = 1;
  // Whether a product's scales are read while the product before it runs.
  static constexpr bool kReadsAhead = false;
  // Whether `promote` reads scales itself, where the registers cannot hold them during a product.
  static constexpr bool kReadsLate = false;
  // Whether a tile's last scale stage holds scales for `apply(shared, acc, warp)`, and the bias.
  static constexpr bool kScalesAtEnd = false;
  // Whether a tile may sum over only a part of its first and its last block. `Shared` then has
  // `head` and `tail`, and `leave_out(stage, warp, start, end)` takes the other values out.
  static constexpr bool kHasEdges = false;
};

// Which tiles a CTA takes. Each warp that loads makes one, from `(p, cta)`. It defines:
//   next()        moves on to the next tile, and is false after the last
//   tile, expert  that tile, and its group of the weights; negative if it has no product
struct SchedulerBase {
  // Whether a tile's range of K may be empty.
  static constexpr bool kHasEmptyTiles = false;
  // Whether it can be made while the preceding kernel runs. It then tells its first tile apart.
  DG_DEVICE static bool is_static(const GemmParams&) { return false; }
  DG_DEVICE bool is_at_first_tile() const { return false; }
  // What one that is not static does while the barriers are initialised.
  DG_DEVICE static void read_routing(const GemmParams&) {}
  // Whether the routing is a caller's counts or ends, which gemm/audit.cuh then checks.
  DG_DEVICE static bool has_bounds(const GemmParams&) { return false; }
  DG_DEVICE static Bounds bounds(const GemmParams&) { return {}; }
  // The tokens of a tile that have a product, one bit each, for a loader of a few.
  DG_DEVICE static u32 tokens_of(const GemmParams& p, const Tile&) { return (1u << p.m) - 1; }
};

// How the operands reach the stages. It is made from `(p, cta, shared)`, and derives from
// `TmaLoader`, which defines these for the operand warp:
//   load_tile(tile, expert, is_early)  requests all blocks of a tile
//   prefetch_experts()                 what it does while a routing cannot be read yet
//   prefetch_weights(expert, n, k)     the same, once it knows its first tile
//   finish()                           after the last tile
struct LoaderBase {
  // A loader whose tokens do not come by TMA brings them in one of the two hooks below.
  static constexpr bool kTokensByTma = true;
  // Whether each row has a token, `token_of(p, row)`. A second warp then runs the loader too.
  static constexpr bool kGathers = false;
  static constexpr int kArrivals = 1;  // on a stage's full barrier

  // For each scale stage, in the scale warps. The tile has `left` blocks to go.
  template <class Scales>
  DG_DEVICE void load_in_scale_warps(Scales&, const Tile&, int left) {}
  // For each stage, in the warps that run the loader.
  DG_DEVICE void load_beside_tma(u32 stage, ptx::Barrier& full, int k) {}
};

// What becomes of the accumulators. A math warp makes one from `(p, shared, warp)`. It defines:
//   kStagingSlots, kArrivals                   the size of `staging_ring`, and its arrivals
//   store(acc, tile, given, position, is_last) for each tile, with what `read_ahead` returned
struct EpilogueBase {
  // What it wants from global memory, asked for before the tile's main loop.
  DG_DEVICE static Nothing read_ahead(const GemmParams&, const OutputTile&) { return {}; }
  // All that the fourth producer warp does, unless it gathers.
  template <class Shared>
  DG_DEVICE static void run_store_warp(const GemmParams&, Shared&) {}
  // After the last tile.
  DG_DEVICE void finish() const {}
};

}  // namespace dg
