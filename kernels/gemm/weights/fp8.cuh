// Weights of one E4M3 byte each, in rows. TMA swizzles them into the stages, and wgmma reads both
// operands from there.
#pragma once

#include "gemm/storage.cuh"
#include "ptx/wgmma.cuh"

namespace dg {

template <class G>
struct Fp8Weights : WeightsBase {
  static_assert(G::kTileK == kLineBytes, "a row of weights is a line, as a token is");
  using Stage = u8[G::kTileN][kLineBytes];

  DG_DEVICE static void prefetch_maps(const GemmParams& p) {
    const int rows = G::rows_from(p.n, 0, 0);
    if (rows >= G::kBoxN) ptx::prefetch_map(p.b_maps.full_box);
    if (u32(rows) % G::kBoxN) ptx::prefetch_map(p.b_maps.short_box);
  }

  // The map for a box that has `rows` rows left to load.
  DG_DEVICE static const ptx::TensorMap& map_for(const GemmParams& p, int rows) {
    return rows < G::kBoxN ? p.b_maps.short_box : p.b_maps.full_box;
  }

  DG_DEVICE static void prefetch(const GemmParams& p, const ClusterCoord<G>& cta, int expert, int n,
                                 int block) {
#pragma unroll
    for (int box = 0; box < G::kBoxesN; ++box) {
      const int offset = cta.first_weight() + box * G::kBoxN, rows = G::rows_from(p.n, n, offset);
      const int2 at = ptx::place(p.b_axes, G::weight_row(p, n, offset), expert);
      if (rows > 0) ptx::prefetch_box(map_for(p, rows), block * G::kTileK, at);
    }
  }

  struct Requests {
    int2 at[G::kBoxesN];  // where the boxes of this CTA's slice start
    int rows;             // of that slice, or of one box if gated; none if not positive
    int bytes;

    DG_DEVICE bool is_empty() const { return rows <= 0; }

    template <bool kReadOnce, bool kRegular>
    DG_DEVICE void start(const GemmParams& p, const ClusterCoord<G>& cta, u32 stage,
                         ptx::Barrier& full, int k, u16 ranks) const {
#pragma unroll
      for (int box = 0; box < G::kBoxesN; ++box) {
        const int row = box * G::kBoxN, left = rows - (G::kGated ? 0 : row);
        if (!G::kGated && (box > 0 || !kRegular) && left <= 0) continue;
        const u32 to = stage + (G::kTileM + cta.first_weight() + row) * kLineBytes;
        ptx::load_box<(G::kClusterM > 1), kReadOnce>(to, full, map_for(p, left), k, at[box], ranks);
      }
    }
  };

  DG_DEVICE static Requests requests_for(const GemmParams& p, const ClusterCoord<G>& cta,
                                         int expert, int n, int rows) {
    Requests requests = {{}, G::kGated ? rows / 2 : rows - cta.first_weight(), bytes_of(p, rows)};
#pragma unroll
    for (int box = 0; box < G::kBoxesN; ++box) {
      const int row = G::weight_row(p, n, cta.first_weight() + box * G::kBoxN);
      requests.at[box] = ptx::uniform(ptx::place(p.b_axes, row, expert));
    }
    return requests;
  }

  DG_DEVICE static int bytes_of(const GemmParams&, int rows) { return rows * kLineBytes; }

  DG_DEVICE static void request_block(const GemmParams& p, Stage& stage, ptx::Barrier& full,
                                      int expert, int n, int rows, int block) {
    ptx::load_box<false, true>(ptx::shared_address(stage), full, map_for(p, rows),
                               block * G::kTileK, ptx::place(p.b_axes, n, expert), 0);
  }

  class Multiplier {
   public:
    // Behind the shuffles, the compiler keeps these instead of deriving them again at each step.
    DG_DEVICE Multiplier(const GemmParams&, const dg::Stage<G>& first, int warp) {
      const int row = warp / 4 * G::kWarpgroupStep;
      rows_descriptor = ptx::uniform(ptx::descriptor_of(G::kSwap ? first.b[row] : first.a[row]));
      cols_descriptor = ptx::uniform(ptx::descriptor_of(G::kSwap ? first.a[0] : first.b[0]));
    }

    template <int kSlices, int kValues>
    DG_DEVICE void start(float (&product)[kValues], int slot, int step) const {
      constexpr int kLine = kLineBytes / 16;  // descriptors count in 16 bytes
      const u32 stage = slot * (sizeof(dg::Stage<G>) / 16) + step % kSlices * (kLine / kSlices);
      const int part = step / kSlices;
      const u32 rows = rows_descriptor + stage + part / G::kColParts * G::kRowBlockStep * kLine;
      const u32 cols = cols_descriptor + stage + part % G::kColParts * G::kWgmmaCols * kLine;
      ptx::start_product<G::kTileK / kSlices>(product, rows, cols);
    }

   private:
    u32 rows_descriptor, cols_descriptor;
  };
};

}  // namespace dg
