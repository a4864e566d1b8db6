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
  static constexpr bool kDecodesAhead = true;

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

    DG_DEVICE void fetch(int slot, int row_block) {
      const u32 stage = slot * sizeof(dg::Stage<G>);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 unit = stage + (half * kUnits + row_block * G::kRowBlockStep / 16) * sizeof(Unit);
        packed[half] = ptx::read_shared_cell(words + unit);
        codes[half] = ptx::read_shared_word(exponents + unit);
      }
    }

    DG_DEVICE void decode() {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 four = packed[half];
        u32(&first)[4] = rows[2 * half], (&second)[4] = rows[2 * half + 1];
        widen<0>(four.x, codes[half], first), widen<1>(four.y, codes[half], first);
        widen<2>(four.z, codes[half], second), widen<3>(four.w, codes[half], second);
      }
    }

    // An access to shared memory waits behind a product whose rows are in registers. So all reads
    // come before the product, and only arithmetic runs beside it.
    template <int kValues>
    DG_DEVICE void start_and_decode(float (&product)[kValues], int slot, int left, int turn) {
      start<1>(product, slot, 0);
      // ptxas would decode between the product's instructions, or after its end. Two branches that
      // are never taken pin that work: the first could change its inputs, the second uses it.
      volatile u32& unknown = *static_cast<volatile u32*>(__cvta_shared_to_generic(words));
#ifndef DG_NO_SECOND
      if (never(left, 2 * turn)) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          packed[half] = make_uint4(unknown, unknown, unknown, unknown), codes[half] = unknown;
        }
      }
#endif
      decode();
      if (never(left, 2 * turn + 1)) {
#pragma unroll
        for (int i = 0; i < 16; ++i) unknown = rows[i / 4][i % 4];
      }
    }

    template <int kSlices, int kValues>
    DG_DEVICE void start(float (&product)[kValues], int slot, int) const {
      static_assert(kSlices == 1, "no scale is left for the promotion");
      ptx::start_product(product, rows, cols_descriptor + slot * (sizeof(dg::Stage<G>) / 16));
    }

   private:
    u32 words, exponents, cols_descriptor;
    uint4 packed[2];
    u32 codes[2];
    u32 rows[4][4];  // for each of a product's instructions

    // Each branch of a loop needs its own number, or ptxas merges them.
    DG_DEVICE static bool never(int positive, int number) {
      asm volatile("" : "+r"(positive));
      return __builtin_expect(positive == -1 - number, false);
    }

    // A group's eight magnitudes fit in two registers, in which `prmt` looks four weights up.
    // Multiplications make that table, because the pipe that permutes and masks is the busier one.
    template <int kWord>
    DG_DEVICE static void widen(u32 word, u32 codes, u32 (&rows)[4]) {
      const u32 half = __dp4a(codes, 1u << 8 * kWord, 0u);
      const u32 low = half * 0x01010100 + 0x06040000, high = half * 0x01010101 + 0x0e0c0a08;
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
