// The recipes with one scale for each 1x32 block of `a`, and for each block of `b` that is
// kWeightRows (1 or 32) by 32. Either operand's scales are FP32 or E8M0.
//
// Each wgmma instruction is a product of its own, so promotion and not the tensor cores sets the
// pace. With 1x32 weights no two values share a factor, and it takes two instructions for each.
#pragma once

#include "common/fp8.cuh"
#include "gemm/accumulators.cuh"
#include "gemm/params.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
struct NarrowScales {
  static constexpr int kSlices = kTileK / kNarrowBlock;
  static constexpr bool kByRow = G::kWeightRows == 1;
  static constexpr bool kScalesAtEnd = false, kReadsAhead = !G::kSwap && !kByRow;

  // As in `BlockScales`.
  static constexpr int kGranule = smaller(G::kTileN & -G::kTileN, G::kWeightRows);
  static constexpr int kGranules = G::kTileN / kGranule;
  static constexpr int kStageSlices = G::kScaleStageBlocks * kSlices;

  // The padding spreads one row's scales over the banks.
  struct Shared {
    alignas(16) float a[kStageSlices][G::kTileM + 4];
    float b[kStageSlices][ceil_div(kGranules, 4) * 4 + 4 * kByRow];
  };

  // Of 16 weights that are wgmma's columns, the four that a thread holds lie side by side. The two of
  // each pair are swapped as well, so that a scale and its product lie in different register banks.
  static constexpr u32 kFlip = !G::kSwap && kByRow;
  DG_DEVICE static u32 place_of(u32 granule) {
    if (!kFlip) return granule;
    return (granule & ~14u) | (granule & 6) << 1 | (granule & 8) >> 2;
  }

  // A scale warp's thread serves one slice of each scale stage, for every few rows.
  //
  // Reads are clamped to the last row, whose results are never stored, and to the last slice, whose
  // products are zeros.
  class Copier {
    static constexpr int kStep = 32 * G::kScaleWarps / kStageSlices;

   public:
    DG_DEVICE Copier(const GemmParams& params, const Tile& tile, int expert, u32 thread)
        : p(params), tile(tile), expert(expert), slice(thread % kStageSlices),
          first(thread / kStageSlices), col(tile.k.first * kSlices + slice) {
      // The weights' scales are as cold as the weights.
      const u8* const origin = origin_of(p.b_scale, p.b_scale_is_e8m0, expert, col - slice);
#pragma unroll 1
      for (int i = thread; i < kGranules; i += 32 * G::kScaleWarps) {
        ptx::prefetch_line(origin + weight_row(i) * row_bytes(p.b_scale, p.b_scale_is_e8m0));
      }
    }

    DG_DEVICE void copy(Shared& shared, int) const {
      float* const tokens = shared.a[slice];
      if (p.a_scale_is_packed && tile.m % 4 == 0) {
        copy_fours(tokens);
      } else {
        const auto row = [&](int i) { return min(tile.m + i, tile.m_end - 1); };
        copy_rows<G::kTileM, false>(tokens, p.a_scale, p.a_scale_is_e8m0, tile.group, row);
      }
      const auto row = [&](int i) { return weight_row(i); };
      copy_rows<kGranules, true>(shared.b[slice], p.b_scale, p.b_scale_is_e8m0, expert, row);
    }

    DG_DEVICE void advance() { col += kStageSlices; }

   private:
    const GemmParams& p;
    const Tile& tile;
    const int expert;
    const u32 slice, first;
    int col;

    DG_DEVICE int weight_row(int granule) const {
      return u32(min(tile.n + granule * kGranule, p.n - 1)) / G::kWeightRows;
    }

    DG_DEVICE static i64 row_bytes(const Scales& scales, bool is_e8m0) {
      return is_e8m0 ? scales.row_stride : 4 * scales.row_stride;
    }

    DG_DEVICE const u8* origin_of(const Scales& scales, bool is_e8m0, int group, int at) const {
      const i64 index = group * scales.group_stride + min(at, p.scale_cols - 1) * scales.col_stride;
      return reinterpret_cast<const u8*>(scales.data) + (is_e8m0 ? index : 4 * index);
    }

    DG_DEVICE void copy_fours(float* to) const {
      const u8* const from = origin_of(p.a_scale, false, tile.group, col) + 4ll * tile.m;
      const int tokens = tile.m_end - tile.m;
#pragma unroll
      for (int i = 0; i < G::kTileM; i += 4 * kStep) {
        const int token = i + 4 * first;
        if (token >= min(tokens, G::kTileM)) break;
        ptx::copy_cell(ptx::shared_address(to + token), from + 4 * token,
                       4 * min(tokens - token, 4));
      }
    }

    template <int kRows, bool kWeights, class Row>
    DG_DEVICE void copy_rows(float* to, const Scales& scales, bool is_e8m0, int group,
                             Row row_of) const {
      // So many bytes are in flight together. Whole batches start on 16 rows.
      constexpr int kCount = ceil_div(kRows, kStep);
      constexpr int kBatch = kCount % 8 == 0 ? 8 : kCount % 4 == 0 ? 4 : kCount;
      const u8* const origin = origin_of(scales, is_e8m0, group, col);
      const i64 stride = row_bytes(scales, is_e8m0);
      to += kWeights ? place_of(first) ^ kFlip : first;
#pragma unroll 1
      for (int start = 0; start < kCount * kStep; start += kBatch * kStep) {
        const int row = start + first;
        const auto from = [&](int i) { return origin + row_of(row + i * kStep) * stride; };
        const auto fits = [&](int i) { return kRows % kStep == 0 || row + i * kStep < kRows; };
        const auto place = [&](int i) {
          return to + start + (kWeights ? place_of(i * kStep) : i * kStep);
        };
        if (is_e8m0) {
          u8 exponents[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) exponents[i] = *from(i);
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            if (fits(i)) *place(i) = widen_e8m0(exponents[i]);
          }
        } else {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            if (fits(i)) ptx::copy_word(place(i), reinterpret_cast<const float*>(from(i)));
          }
        }
      }
    }
  };

  // A math thread's scales for one step.
  struct Fragment {
    static constexpr int kValues = G::kWgmmaCols / 2;
    static_assert(!kFlip || G::kWgmmaCols % 16 == 0, "see `place_of`");
    float a[G::kSwap ? kValues / 2 : 2];
    float b[G::kSwap ? 2 : kByRow ? kValues / 2 : kGranules];

    DG_DEVICE void load(const Shared& shared, int block, int warp, int step) {
      using Acc = Accumulators<G>;
      const int slice = block * kSlices + step % kSlices, part = step / kSlices;
      const int row = Acc::first_row(warp, part / G::kColParts);
      const int first = part % G::kColParts * kValues;
      const float *const tokens = shared.a[slice], *const weights = shared.b[slice];
      if constexpr (G::kSwap) {
        b[0] = weights[u32(row + kByRow * Acc::row(0)) / kGranule];
        b[1] = kByRow ? weights[row + Acc::row(2)] : b[0];
#pragma unroll
        for (int v = 0; v < kValues; v += 4) {
          const float2 pair = *reinterpret_cast<const float2*>(tokens + Acc::col(first + v));
          a[v / 2] = pair.x, a[v / 2 + 1] = pair.y;
        }
      } else {
        a[0] = tokens[row + Acc::row(0)], a[1] = tokens[row + Acc::row(2)];
        if constexpr (kByRow) {
#pragma unroll
          for (int v = 0; v < kValues; v += 8) {
            const float* const four = weights + 2 * (first + v) + 4 * (ptx::lane() % 4);
            const auto [x, y, z, w] = *reinterpret_cast<const float4*>(four);
            b[v / 2] = y, b[v / 2 + 1] = x, b[v / 2 + 2] = w, b[v / 2 + 3] = z;
          }
        } else {
#pragma unroll
          for (int i = 0; i < kGranules; ++i) b[i] = weights[i];
        }
      }
    }

    DG_DEVICE float promote(int step, int v, float product, float sum) const {
      const int row = v / 2 % 2, col = v / 4 * 2 + v % 2;
      const float token = a[G::kSwap ? col : row];
      if constexpr (kByRow) return fmaf(__fmul_rn(product, b[G::kSwap ? row : col]), token, sum);
      const int weight = step / kSlices % G::kColParts * G::kWgmmaCols + 8 * (v / 4);
      return fmaf(product, token * b[G::kSwap ? 0 : weight / kGranule], sum);
    }
  };
};

}  // namespace dg
