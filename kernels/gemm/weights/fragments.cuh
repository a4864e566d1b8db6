// 4-bit weights, as dg_aot.prepare_weights packs them. A thread widens its own in its registers,
// where wgmma takes them as its 64 rows.
//
// A unit is 16 rows by 64 of K: four words for each of a warp's lanes, and then their scales. A
// slab is all rows' units for those 64 values of K.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/storage.cuh"
#include "ptx/wgmma.cuh"

namespace dg {

// A format derives from it, and defines:
//   Packed                    a thread's part of one unit
//   kScaleStride              the bytes from the scales of rows g and g + 8 to the next rows'
//   read(words, scales, size) gets that, from the addresses of its words and the unit's scales
//   widen(packed, step, rows) gives the rows of one of the unit's instructions
// Its units have kUnitBytes, or with kHasShortUnits as many as the launch says.
template <class G, int kUnitBytes, bool kHasShortUnits = false>
struct FragmentWeights : WeightsBase {
  static_assert(G::kIsPacked && G::kSwap && G::kColParts == 1 && G::kClusterM == 1,
                "a weight is widened once, for one product of one CTA");

  // A gated tile's rows lie in two runs.
  static constexpr int kSlabK = 64, kSlabs = G::kTileK / kSlabK, kRuns = G::kGated ? 2 : 1;
  static constexpr int kWordBytes = 512, kRunBytes = G::kTileN / 16 / kRuns * kUnitBytes;
  using Stage = u8[kSlabs * kRuns][kRunBytes];

  DG_DEVICE static int bytes_of(const GemmParams& p, int rows) {
    return kSlabs * run_bytes(p, rows);
  }

  DG_DEVICE static void prefetch(const GemmParams& p, const ClusterCoord<G>&, int expert, int n,
                                 int block) {
    const int rows = min(p.n - n, G::kTileN);
    if (rows <= 0) return;
    const Requests own = {offset_of(p, expert, n), bytes_of(p, rows)};
    own.for_each_run(p, block * G::kTileK, [](u32, const u8* source, u32 bytes) {
      ptx::prefetch_bytes(source, bytes);
    });
  }

  struct Requests {
    i64 offset;  // of the tile's first unit
    int bytes;

    DG_DEVICE bool is_empty() const { return !bytes; }

    template <bool kReadOnce, bool kRegular>
    DG_DEVICE void start(const GemmParams& p, const ClusterCoord<G>&, u32 stage, ptx::Barrier& full,
                         int k, u16) const {
      if (!kRegular && is_empty()) return;
      for_each_run(p, k, [&](u32 place, const u8* source, u32 size) {
        ptx::load_bytes<kReadOnce>(stage + G::kTileM * kLineBytes + place, full, source, size);
      });
    }

    // Where K ends with the first of a stage's two slabs, that one is read twice. The tokens are
    // zeros there, but stale bytes could widen to a NaN.
    template <class Visit>
    DG_DEVICE void for_each_run(const GemmParams& p, u32 k, Visit visit) const {
#pragma unroll
      for (u32 i = 0; i < kSlabs; ++i) {
        const u32 slab = min(k / kSlabK + i, i ? p.packed.last_slab : ~0u);
        const u8* const source = p.packed.data + offset + u64(slab) * p.packed.slab_bytes;
#pragma unroll
        for (u32 run = 0; run < kRuns; ++run) {
          const u32 skipped = u32(G::weight_row(p, 0, run * kScaleBlock)) / 16 * unit_bytes(p);
          visit((i * kRuns + run) * kRunBytes, source + skipped, u32(bytes) / (kSlabs * kRuns));
        }
      }
    }
  };

  DG_DEVICE static Requests requests_for(const GemmParams& p, const ClusterCoord<G>&, int expert,
                                         int n, int rows) {
    return {offset_of(p, ptx::uniform(expert), ptx::uniform(n)), bytes_of(p, rows)};
  }

  DG_DEVICE static void request_block(const GemmParams& p, Stage& stage, ptx::Barrier& full,
                                      int expert, int n, int rows, int block) {
    const Requests own = {offset_of(p, expert, n), bytes_of(p, rows)};
    own.for_each_run(p, block * G::kTileK, [&](u32 place, const u8* source, u32 size) {
      ptx::load_bytes<true>(ptx::shared_address(stage) + place, full, source, size);
    });
  }

  class Multiplier {
   public:
    DG_DEVICE Multiplier(const GemmParams& p, const dg::Stage<G>& first, int warp) : p(p) {
      const u32 unit =
          ptx::shared_address(first.b) + Accumulators<G>::first_row(warp, 0) / 16 * unit_bytes(p);
      words = unit + 16 * ptx::lane();
      scales = unit + kWordBytes + ptx::lane() / 4 * G::Weights::kScaleStride;
      cols_descriptor = ptx::uniform(ptx::descriptor_of(first.a));
    }

    DG_DEVICE auto read(int slot, int row_block, int slab) const {
      const u32 step = G::kGated ? kRunBytes : G::kRowBlockStep / 16 * unit_bytes(p);
      const u32 unit = slot * sizeof(dg::Stage<G>) + slab * kRuns * kRunBytes + row_block * step;
      return G::Weights::read(words + unit, scales + unit, unit_bytes(p));
    }

    // One of a block's four instructions.
    template <int kValues>
    DG_DEVICE void start_step(float (&product)[kValues], const u32 (&rows)[4], int slot, int step,
                              bool adds) const {
      const u32 cols = cols_descriptor + slot * (sizeof(dg::Stage<G>) / 16) + 2 * step;
      adds ? ptx::start_step<true>(product, rows, cols)
           : ptx::start_step<false>(product, rows, cols);
    }

    // For wide tiles, which have no registers to widen ahead in.
    template <int kSlices, int kValues>
    DG_DEVICE void start(float (&product)[kValues], int slot, int row_block) const {
      static_assert(kSlices == 1, "no scale is left for the promotion");
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const auto packed = read(slot, row_block, slab);
#pragma unroll
        for (int i = 0; i < 4 / kSlabs; ++i) {
          u32 rows[4];
          G::Weights::widen(packed, i, rows);
          ptx::fence_steps();
          start_step(product, rows, slot, slab * 4 / kSlabs + i, slab + i > 0);
        }
      }
      ptx::commit_product();
    }

   private:
    const GemmParams& p;
    u32 words, scales, cols_descriptor;
  };

 protected:
  DG_DEVICE static u32 word_of(const uint4& words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
  }

 private:
  DG_DEVICE static u32 unit_bytes(const GemmParams& p) {
    return kHasShortUnits ? p.packed.unit_bytes : kUnitBytes;
  }

  DG_DEVICE static int run_bytes(const GemmParams& p, u32 rows) {
    return (rows + 15) / 16 * unit_bytes(p);
  }

  DG_DEVICE static i64 offset_of(const GemmParams& p, int expert, int n) {
    return expert * p.packed.group_bytes + u32(run_bytes(p, G::weight_row(p, n, 0)));
  }
};

}  // namespace dg
