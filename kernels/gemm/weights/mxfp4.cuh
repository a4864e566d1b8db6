// MXFP4 weights, as dg_aot.prepare_weights packs them. A thread widens its own to E5M2 in its
// registers, where wgmma takes them as its 64 rows.
//
// E5M2 holds any E2M1 value times a power of two, over 26 octaves. So each group's scale, relative
// to the largest of its row, goes into the values, and the row's own is applied at the end.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/storage.cuh"
#include "ptx/wgmma.cuh"

namespace dg {

template <class G>
struct Mxfp4Weights : WeightsBase {
  static_assert(G::kSwap && G::kColParts == 1 && G::kClusterM == 1 && G::kTileK == 128,
                "a weight is widened once, for one product of one CTA");
  static constexpr bool kThreadsRead = true;

  // 16 rows by 64 of K, which is two of a warp's instructions. Word w of lane l belongs to row
  // l / 4 + 8 (w % 2) and to scale group w / 2, and has the eight weights that the lane needs.
  struct Unit {
    uint4 words[32];
    u32 exponents[8];  // byte w of number l / 4 is the E5M2 code of that word's magnitude 0.5
  };
  // A stage takes two slabs. A gated tile's rows lie in two runs.
  static constexpr int kSlabK = 64, kRuns = G::kGated ? 2 : 1, kUnits = G::kTileN / 16;
  using Stage = Unit[2][kUnits];

  DG_DEVICE static int bytes_of(int rows) { return 2 * run_bytes(rows); }

  DG_DEVICE static void prefetch(const GemmParams& p, const ClusterCoord<G>&, int expert, int n,
                                 int block) {
    const int rows = min(p.n - n, G::kTileN);
    if (rows <= 0) return;
    const Requests own = {offset_of(p, expert, n), bytes_of(rows)};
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

    // Where K ends with a stage's first slab, that one is read twice. The tokens are zeros there,
    // but stale bytes could widen to a NaN.
    template <class Visit>
    DG_DEVICE void for_each_run(const GemmParams& p, u32 k, Visit visit) const {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32 slab = min(k / kSlabK + half, half ? p.packed.last_slab : ~0u);
        const u8* const source = p.packed.data + offset + u64(slab) * p.packed.slab_bytes;
#pragma unroll
        for (u32 run = 0; run < kRuns; ++run) {
          const u32 skipped = u32(G::weight_row(p, 0, run * kScaleBlock)) / 16 * u32(sizeof(Unit));
          visit((half * kRuns + run) * sizeof(Stage) / (2 * kRuns), source + skipped,
                u32(bytes) / (2 * kRuns));
        }
      }
    }
  };

  DG_DEVICE static Requests requests_for(const GemmParams& p, const ClusterCoord<G>&, int expert,
                                         int n, int rows) {
    return {offset_of(p, ptx::uniform(expert), ptx::uniform(n)), bytes_of(rows)};
  }

  DG_DEVICE static void request_block(const GemmParams& p, Stage& stage, ptx::Barrier& full,
                                      int expert, int n, int rows, int block) {
    const Requests own = {offset_of(p, expert, n), bytes_of(rows)};
    own.for_each_run(p, block * G::kTileK, [&](u32 place, const u8* source, u32 size) {
      ptx::load_bytes<true>(ptx::shared_address(stage) + place, full, source, size);
    });
  }

  class Multiplier {
   public:
    DG_DEVICE Multiplier(const dg::Stage<G>& first, int warp) {
      const Unit& unit = first.b[0][Accumulators<G>::first_row(warp, 0) / 16];
      words = ptx::shared_address(&unit.words[ptx::lane()]);
      exponents = ptx::shared_address(&unit.exponents[ptx::lane() / 4]);
      cols_descriptor = ptx::uniform(ptx::descriptor_of(first.a));
    }

    // Each instruction starts as soon as its weights are ready, and hides the work on the next.
    template <int kSlices, int kValues>
    DG_DEVICE void start(float (&product)[kValues], int slot, int row_block) const {
      static_assert(kSlices == 1, "no scale is left for the promotion");
      const u32 stage = slot * sizeof(dg::Stage<G>);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 unit = stage + (half * kUnits + row_block * G::kRowBlockStep / 16) * sizeof(Unit);
        const uint4 four = ptx::read_shared_cell(words + unit);
        const u32 codes = ptx::read_shared_word(exponents + unit);
        const u32 cols = cols_descriptor + stage / 16 + 4 * half;
        u32 rows[4];
        widen<0>(four.x, codes, rows), widen<1>(four.y, codes, rows);
        if (half == 0) ptx::start_step<false>(product, rows, cols);
        if (half == 1) ptx::start_step<true>(product, rows, cols);
        widen<2>(four.z, codes, rows), widen<3>(four.w, codes, rows);
        ptx::start_step<true>(product, rows, cols + 2);
      }
      ptx::commit_product();
    }

   private:
    u32 words, exponents, cols_descriptor;

    // A group's eight magnitudes fit in two registers, in which `prmt` looks four weights up.
    template <int kWord>
    DG_DEVICE static void widen(u32 word, u32 codes, u32 (&rows)[4]) {
      u32 low, high;
      if constexpr (G::kTileM <= 64) {  // multiplying spares the pipe that permutes and masks
        const u32 half = __dp4a(codes, 1u << 8 * kWord, 0u);
        low = half * 0x01010100 + 0x06040000, high = half * 0x01010101 + 0x0e0c0a08;
      } else {  // the promotion needs the multipliers
        const u32 half = ptx::pick_bytes(codes, 0, 0x1111 * kWord);
        low = half * 256 + 0x06040000, high = half + 0x0e0c0a08;
      }
      const u32 magnitudes = word & 0x77777777;
      rows[kWord % 2] = ptx::pick_bytes(low, high, magnitudes) | word & 0x80808080;
      rows[kWord % 2 + 2] = ptx::pick_bytes(low, high, magnitudes >> 16) | word << 4 & 0x80808080;
    }
  };

 private:
  DG_DEVICE static int run_bytes(u32 rows) { return (rows + 15) / 16 * sizeof(Unit); }

  DG_DEVICE static i64 offset_of(const GemmParams& p, int expert, int n) {
    return expert * p.packed.group_bytes + u32(run_bytes(G::weight_row(p, n, 0)));
  }
};

}  // namespace dg
