// The main loops for weights that the math threads widen in their registers.
//
// A wgmma whose rows are registers holds up the loads from shared memory that follow it. So these
// loops read a whole stage first, then widen, and then start their instructions together.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/cursor.cuh"
#include "ptx/wgmma.cuh"

namespace dg {

// It takes a whole tile, whose first stage is full, with instructions that are kCols wide.
template <class G, int kCols>
class WideningLoop {
  using Weights = typename G::Weights;
  using Packed = typename Weights::Packed;
  using Product = float[kCols / 2];
  static constexpr int kSlabs = Weights::kSlabs, kUnits = G::kRowBlocks * kSlabs;
  static constexpr int kUnitSteps = 4 / kSlabs;
  // Without that room, only one unit is read at a time, and only one step of it widened.
  static constexpr bool kHasRoom = G::kWidensAhead;
  static constexpr int kBurst = kHasRoom ? kUnitSteps : 1;

 public:
  DG_DEVICE WideningLoop(Cursor<G>& at, const typename Weights::Multiplier& multiplier)
      : at(at), multiplier(multiplier) {}

  // The tensor cores sum all of K, while two bursts' rows take turns in the registers. The sums are
  // scaled into `acc`: ptxas cannot fit instructions of several widths to the same registers.
  DG_DEVICE void accumulate(Accumulators<G>& acc) {
    Product sums[G::kRowBlocks] = {};
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      accumulate_block(sums, is_first);
      if (--at.left == 0) break;
      if constexpr (kUnits % 2 && kHasRoom) {
        accumulate_block(sums, false);
        if (--at.left == 0) break;
      }
    }
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) ptx::finish_product<0>(sums[r]);
    at.release_stage(spent);
    G::Scaling::apply(at.scale_stage().scales, sums, acc, at.warp);
  }

  // A block is widened while the one before it runs, which is then promoted.
  DG_DEVICE void promote_behind(Accumulators<G>& acc) {
    Pending pending = {};
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      start_block(acc, pending, 0, is_first);
      if (at.left == 1) break;
      start_block(acc, pending, 1, false);
      if (at.left == 2) break;
      at.move_on(2);
    }
    promote(acc, pending);
    at.move_on(at.left);
  }

 private:
  struct Pending {
    Product products[G::kRowBlocks];
    typename G::Scaling::Fragment scales[G::kRowBlocks];
  };

  Cursor<G>& at;
  const typename Weights::Multiplier& multiplier;
  int spent = 0;  // the slot of the block before

  DG_DEVICE int take_stage() {
    at.shared.stage_ring.wait_full(at.stage_at);
    const int slot = at.stage_at.slot;
    at.stage_at.advance();
    return slot;
  }

  DG_DEVICE void read_stage(Packed (&packed)[kUnits], int slot) const {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) packed[u] = multiplier.read(slot, u / kSlabs, u % kSlabs);
  }

  // The compiler would sink this work in between the instructions.
  DG_DEVICE static void widen_now(const Packed& packed, int step, u32 (&rows)[4]) {
    Weights::widen(packed, step, rows);
    asm volatile("" : "+r"(rows[0]), "+r"(rows[1]), "+r"(rows[2]), "+r"(rows[3]));
  }

  DG_DEVICE void accumulate_block(Product (&sums)[G::kRowBlocks], bool is_first) {
    const int slot = take_stage();
    Packed packed[kUnits];
    if constexpr (kHasRoom) read_stage(packed, slot);
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if constexpr (!kHasRoom) packed[u] = multiplier.read(slot, u / kSlabs, u % kSlabs);
#pragma unroll
      for (int first = 0; first < kUnitSteps; first += kBurst) {
        u32 rows[kBurst][4];
#pragma unroll
        for (int i = 0; i < kBurst; ++i) widen_now(packed[u], first + i, rows[i]);
        ptx::fence_steps();
#pragma unroll
        for (int i = 0; i < kBurst; ++i) {
          const int step = u % kSlabs * kUnitSteps + first + i;
          multiplier.start_step(sums[u / kSlabs], rows[i], slot, step, true);
        }
        ptx::commit_product();
        ptx::wait_products<1>();
        if (u + first == 0) at.release_stage(spent, !is_first);
      }
    }
    spent = slot;
  }

  DG_DEVICE void start_block(Accumulators<G>& acc, Pending& pending, int index, bool is_first) {
    const int slot = take_stage();
    Packed packed[kUnits];
    read_stage(packed, slot);
    u32 rows[kUnits * kUnitSteps][4];
#pragma unroll
    for (int i = 0; i < kUnits * kUnitSteps; ++i) {
      widen_now(packed[i / kUnitSteps], i % kUnitSteps, rows[i]);
    }
    if (!is_first) promote(acc, pending);
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) {
      pending.scales[r].load(at.scale_stage().scales, at.block + index, at.warp, r);
    }
    ptx::fence_steps();
#pragma unroll
    for (int i = 0; i < 4 * G::kRowBlocks; ++i) {
      const int r = i % G::kRowBlocks, step = i / G::kRowBlocks;
      multiplier.start_step(pending.products[r], rows[4 * r + step], slot, step, step > 0);
    }
    ptx::commit_product();
    spent = slot;
  }

  DG_DEVICE void promote(Accumulators<G>& acc, Pending& pending) const {
    static_assert(!G::Scaling::kReadsLate, "the scale stage may be gone by now");
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) ptx::finish_product<0>(pending.products[r]);
    at.release_stage(spent);
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) {
#pragma unroll
      for (int v = 0; v < kCols / 2; ++v) {
        float& sum = acc.values[r][v];
        sum = pending.scales[r].promote(r, v, pending.products[r][v], sum);
      }
    }
  }
};

}  // namespace dg
