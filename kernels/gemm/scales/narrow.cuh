// The scaling with one scale for each 1x32 block of `a`, and for each block of `b` that is
// kWeightRows (1 or 32) by 32. Either operand's scales are FP32 or E8M0. In `moe` the tokens'
// blocks may be 1x128.
//
// Each wgmma instruction is a product of its own, so promotion and not the tensor cores is the
// bottleneck. With 1x32 weights no two values share a factor, so each takes two instructions.
#pragma once

#include "common/fp8.cuh"
#include "gemm/accumulators.cuh"
#include "gemm/params.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
struct NarrowScales : ScalingBase {
  static constexpr int kSlices = G::kTileK / kNarrowBlock;
  static constexpr bool kByRow = G::kWeightRows == 1;
  static constexpr bool kReadsAhead = !G::kSwap && !kByRow && !G::kGated;

  // As in `BlockScales`.
  static constexpr int kGranule =
      smaller(G::kGated && G::kSwap ? 16 : G::kTileN & -G::kTileN, G::kWeightRows);
  static constexpr int kGranules = G::kTileN / kGranule;
  static constexpr int kStageSlices = G::kScaleStageBlocks * kSlices;

  // The padding spreads one row's scales over the banks.
  struct Shared {
    alignas(16) float a[kStageSlices][G::kTileM + 4];
    float b[kStageSlices][ceil_div(kGranules, 4) * 4 + 4 * kByRow];

    DG_DEVICE void set_token(int block, int token, float scale) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) a[block * kSlices + slice][token] = scale;
    }
  };

  // Where the weights are wgmma's columns, a thread's scales lie side by side. The two of each pair
  // are swapped as well, so that a scale and its product lie in different register banks.
  static constexpr u32 kFlip = !G::kSwap && kByRow;
  DG_DEVICE static u32 place_of(u32 granule) {
    return kFlip ? Accumulators<G>::place_of(granule) : granule;
  }

  // A scale warp's thread, as it walks along a tile's K.
  //
  // Reads are clamped to the last slice, whose products are zeros, and to the last row of weights.
  // Tokens past the end keep stale scales. Those rows reach only results that are never stored.
  class Copier {
    static constexpr int kThreads = 32 * G::kScaleWarps;
    static constexpr int kStep = kThreads / kStageSlices;  // rows, where a thread takes one slice

   public:
    DG_DEVICE Copier(const GemmParams& params, const Tile& tile, int expert, u32 thread)
        : p(params), tile(tile), expert(expert), thread(thread), col(tile.k.first * kSlices) {
      prefetch_weights(col);
    }

    DG_DEVICE void copy(Shared& shared, int) const {
      const u32 slice = thread % kStageSlices;
      const int tokens = min(tile.m_end - tile.m, G::kTileM);
      const int a_col = clamped(col + slice) >> p.a_slice_shift;
      const Source a(p.a_scale, p.a_scale_is_e8m0, tile.group, a_col);
      if constexpr (G::Loader::kGathers) {
#pragma unroll 4
        for (int token = thread / kStageSlices; token < tokens; token += kStep) {
          a.copy(&shared.a[slice][token], G::Loader::token_of(p, tile.m + token));
        }
      } else if constexpr (!G::Loader::kTokensByTma) {
        // The loader works them out.
      } else if (p.a_scale_is_packed && (tile.m | tokens) % 4 == 0) {
#pragma unroll
        for (int i = 0; i < G::kTileM; i += 4 * kStep) {
          const int token = i + 4 * (thread / kStageSlices);
          if (token >= tokens) break;
          const u8* const from = a.origin + 4ll * (tile.m + token);
          ptx::copy_four_words(&shared.a[slice][token], reinterpret_cast<const float*>(from));
        }
      } else {
#pragma unroll 1
        for (int token = thread / kStageSlices; token < tokens; token += kStep) {
          a.copy(&shared.a[slice][token], tile.m + token);
        }
      }
      if (kByRow && p.b_scale_is_packed) return expand_words(shared);
      const Source b(p.b_scale, p.b_scale_is_e8m0, expert, clamped(col + slice));
#pragma unroll 2
      for (u32 i = thread / kStageSlices; i < kGranules; i += kStep) {
        b.copy(&shared.b[slice][place_of(i) ^ kFlip], weight_row(i));
      }
    }

    DG_DEVICE void advance() {
      col += kStageSlices;
      if (kByRow && p.b_scale_is_packed && col % 32 < kStageSlices) prefetch_weights(col + 64);
    }

   private:
    // One column of an operand's scales.
    struct Source {
      const u8* origin;
      i64 row_bytes;
      bool is_e8m0;

      DG_DEVICE Source(const Scales& scales, bool is_e8m0, int group, int col) : is_e8m0(is_e8m0) {
        const i64 index = group * scales.group_stride + col * scales.col_stride;
        origin = reinterpret_cast<const u8*>(scales.data) + (is_e8m0 ? index : 4 * index);
        row_bytes = is_e8m0 ? scales.row_stride : 4 * scales.row_stride;
      }

      DG_DEVICE const u8* at(u32 row) const { return origin + row * row_bytes; }

      DG_DEVICE void copy(float* to, u32 row) const {
        if (is_e8m0) {
          *to = widen_e8m0(*at(row));
        } else {
          ptx::copy_word(to, reinterpret_cast<const float*>(at(row)));
        }
      }
    };

    const GemmParams& p;
    const Tile& tile;
    const int expert;
    const u32 thread;
    int col;  // the stage's first slice

    DG_DEVICE int clamped(int slice) const { return min(slice, p.scale_cols - 1); }

    DG_DEVICE u32 weight_row(int granule) const {
      return u32(G::clamped_row(p, tile.n, granule * kGranule)) / G::kWeightRows;
    }

    // The weights' scales are as cold as the weights.
    DG_DEVICE void prefetch_weights(int slice) const {
      const Source b(p.b_scale, p.b_scale_is_e8m0, expert, clamped(slice));
#pragma unroll 1
      for (int i = thread; i < kGranules; i += kThreads) ptx::prefetch_line(b.at(weight_row(i)));
    }

    // MXFP8 as it is stored: a block's four exponents are one word. All loads start at once.
    DG_DEVICE void expand_words(Shared& shared) const {
      constexpr int kRows = kThreads / G::kScaleStageBlocks, kCount = ceil_div(kGranules, kRows);
      const u32 slice = thread % G::kScaleStageBlocks * kSlices;
      const u32 first = thread / G::kScaleStageBlocks;
      const Source b(p.b_scale, true, expert, min(col + int(slice), p.scale_cols - kSlices));
      u32 words[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        words[i] = *reinterpret_cast<const u32*>(b.at(weight_row(first + i * kRows)));
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (kGranules % kRows && first + i * kRows >= kGranules) break;
#pragma unroll
        for (int s = 0; s < kSlices; ++s) {
          const float scale = widen_e8m0(words[i] >> 8 * s);
          shared.b[slice + s][(place_of(first) ^ kFlip) + i * kRows] = scale;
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
      if constexpr (kByRow) {
        return fmaf(multiply_yielding(product, b[G::kSwap ? row : col]), token, sum);
      }
      const int weight = step / kSlices % G::kColParts * G::kWgmmaCols + 8 * (v / 4);
      return fmaf(product, token * b[G::kSwap ? 0 : weight / kGranule], sum);
    }
  };
};

}  // namespace dg
