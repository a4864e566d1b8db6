// The epilogue that writes a warp's accumulators to `out`, through its own staging memory.
//
// No warp waits for another here, so one warpgroup's stores overlap the other's products.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/epilogue/store_warp.cuh"
#include "gemm/epilogue/write_columns.cuh"
#include "gemm/row_layouts.cuh"

namespace dg {

template <class G>
class StoreEpilogue : public EpilogueBase {
  using Acc = Accumulators<G>;
  // TMA stores chunks of 16 rows by kChunkCols. Both paths work in squares of 16 by 16.
  static constexpr int kChunksPerBlock = G::kCols / G::kChunkCols;
  static constexpr int kChunkBytes = 16 * 2 * ceil_div(G::kChunkCols, 16) * 16;
  static constexpr int kRunBytes = G::kSwap ? 32 : G::kChunkCols * 2;  // one token of a chunk
  static constexpr bool kSwizzled = kRunBytes == 32 || kRunBytes == 64 || kRunBytes == 128;
  static constexpr int kSquaresPerBlock = ceil_div(G::kCols, 16);
  static constexpr int kSquareStride = 20;  // floats; the padding avoids bank conflicts

  static_assert(G::kStagingBytes >= 16 * kSquareStride * sizeof(float), "a square must fit");
  static_assert(G::kStagingBytes % (kSwizzled ? 8 * kRunBytes : 128) == 0, "TMA's alignment");

 public:
  static constexpr int kStagingSlots = 1, kArrivals = 32 * G::kMathWarps;  // of `staging_ring`
  static constexpr int kChunks = G::kRowBlocks * kChunksPerBlock;
  // Whether the store warp takes the stores over, which needs room to stage a whole tile.
  static constexpr bool kHasStoreWarp =
      !G::kIsPacked && G::kSplitK == 1 && G::kStagingBytes >= kChunks * kChunkBytes;

  DG_DEVICE StoreEpilogue(const GemmParams& params, SharedStorage<G>& shared, int warp)
      : p(params), shared(shared), staging(shared.staging[warp / G::kSplitK]), warp(warp),
        lane(ptx::fresh_lane()) {}

  DG_DEVICE void store(const Acc& acc, const OutputTile& tile, Nothing, RingPosition<1> at,
                       bool is_last) const {
    if constexpr (G::kIsPacked) {
      p.out_is_packed && !tile.has_holes() ? write_columns(acc, tile) : store_general(acc, tile);
    } else {
      p.out_is_packed ? store_packed(acc, tile, at, is_last) : store_general(acc, tile);
    }
  }

  DG_DEVICE static void run_store_warp(const GemmParams& p, SharedStorage<G>& shared) {
    if constexpr (!G::kIsPacked) store_staged_tiles(p, shared);
  }

  // TMA clips at the tensor's edge, but not at a group's.
  DG_DEVICE bool can_use_tma(const OutputTile& tile) const {
    if constexpr (G::kRowSubtiles) return true;  // its rows are cut only between chunks
    const int reach = G::kSwap ? G::kTileM : Acc::first_row(warp, G::kRowBlocks - 1) + 16;
    const bool is_clipped = tile.m_end == p.m || tile.m + reach <= tile.m_end;
    return __all_sync(kAllLanes, is_clipped && !tile.has_holes());
  }

  template <int kCount>
  DG_DEVICE void send_chunks(const OutputTile& tile, int first) const {
    if (!ptx::elect_one()) return;
#pragma unroll
    for (int chunk = first; chunk < first + kCount; ++chunk) {
      const int2 at = chunk_corner(tile, chunk);
      if (!holds(tile, chunk * G::kChunkCols) || at.x >= tile.m_end) continue;
      ptx::store_box(p.out_map, buffer_of(chunk), at.y, ptx::place(p.out_axes, at.x, tile.group));
    }
  }

  DG_DEVICE void finish() const {
    if (kHasStoreWarp && p.out_is_packed) hand_over({-1});
    // Shared memory must outlive the stores that read it.
    wait_for_staging<0>();
  }

 protected:
  const GemmParams& p;
  SharedStorage<G>& shared;
  u8* const staging;
  const int warp;
  const u32 lane;

  template <int kPending>
  DG_DEVICE static void wait_for_staging() {
    ptx::wait_stores_read<kPending>();
    __syncwarp();
  }

  DG_DEVICE void hand_over(const OutputTile& tile) const {
    if (warp == 0) shared.staged = tile;
    shared.staging_ring.full[0].arrive();
  }

  DG_DEVICE static bool holds(const OutputTile& tile, int col) {
    return !(G::kSubtiles && tile.is_subtile() && col >= G::kSubtileN);
  }

  // `fill_padding` writes such a row.
  DG_DEVICE bool is_hole(const OutputTile& tile, int token) const {
    return tile.has_holes() && is_padding(p, token);
  }

  // The token and the weight at a row block's first row and at column `col`.
  DG_DEVICE int2 corner(const OutputTile& tile, int row_block, int col) const {
    const int row = Acc::first_row(warp, row_block);
    return G::kSwap ? make_int2(tile.m + col, tile.n + row) : make_int2(tile.m + row, tile.n + col);
  }

  // All chunks are staged at once where they fit. Otherwise they go through a ring.
  static constexpr int kFitting = smaller(G::kStagingBytes / kChunkBytes, kChunks);
  static_assert(G::kIsPacked || (kFitting > 0 && kChunks % kFitting == 0),
                "each tile starts at the ring's start");

  DG_DEVICE u8* buffer_of(int chunk) const { return staging + chunk % kFitting * kChunkBytes; }

  // The usual case with 4-bit weights, whose tiles are seldom full.
  DG_DEVICE void write_columns(const Acc& acc, const OutputTile& tile) const {
    using Writer = ColumnWriter<G::kRowBlocks, G::kCols / 2>;
    static_assert(G::kStagingBytes >= Writer::kStagingBytes, "a run of tokens must fit");
    const int2 at = corner(tile, 0, 0);
    u8* const origin = p.out + tile.group * p.out_group_bytes + at.x * p.out_row_bytes + 2ll * at.y;
    const Writer writer = {staging, origin, p.out_row_bytes, tile.m_end - tile.m, p.n - at.y};
    writer.write(p.out_type, acc.values);
  }

  // The usual case: 16-bit results that fill whole, aligned cells of 16 bytes.
  DG_DEVICE void store_packed(const Acc& acc, const OutputTile& tile, RingPosition<1> at,
                              bool is_last) const {
    constexpr int kAtOnce = kFitting == kChunks ? kChunks : 1;
    const bool by_tma = can_use_tma(tile);
    const bool hands_over = kHasStoreWarp && !__any_sync(kAllLanes, is_last);
#pragma unroll
    for (int first = 0; first < kChunks; first += kAtOnce) {
      if (kHasStoreWarp) shared.staging_ring.wait_empty(at);
      wait_for_staging<kFitting / kAtOnce - 1>();
      if (p.out_type == FloatType::kBf16) {
        stage_chunks<FloatType::kBf16, kAtOnce>(acc, first, buffer_of(first));
      } else {
        stage_chunks<FloatType::kFp16, kAtOnce>(acc, first, buffer_of(first));
      }
      if (hands_over) hand_over(tile);
      if (by_tma && hands_over) return;
      if (by_tma) {
        ptx::fence_for_async_proxy();
        __syncwarp();
        send_chunks<kAtOnce>(tile, first);
      } else {
        __syncwarp();
#pragma unroll 1
        for (int i = first; i < first + kAtOnce; ++i) copy_chunk(tile, i, buffer_of(i));
      }
      // Even when empty, so that the groups stay in step with the ring.
      ptx::commit_stores();
    }
  }

  DG_DEVICE int2 chunk_corner(const OutputTile& tile, u32 chunk) const {
    return corner(tile, chunk / kChunksPerBlock, chunk % kChunksPerBlock * G::kChunkCols);
  }

  // TMA's swizzle: bits 7 and up of an offset flip the number of its 16-byte cell.
  DG_DEVICE static u32 cell_offset(u32 line, u32 cell) {
    const u32 flip = kSwizzled ? line * kRunBytes / 128 % (kRunBytes / 16) : 0;
    return line * kRunBytes + 16 * (cell ^ flip);
  }

  template <FloatType kType, int kCount>
  DG_DEVICE void stage_chunks(const Acc& acc, int first, u8* buffer) const {
    constexpr int kSquares = ceil_div(G::kChunkCols, 16);
#pragma unroll
    for (int i = 0; i < kCount * kSquares; ++i) {
      const int chunk = first + i / kSquares, square = i % kSquares;
      const float* v = &acc.values[chunk / kChunksPerBlock]
                                   [chunk % kChunksPerBlock * G::kChunkCols / 2 + 8 * square];
      u32 pairs[4] = {};
#pragma unroll
      for (int j = 0; j < min(4, G::kCols / 4); ++j) {
        pairs[j] = pack_pair(kType, v[2 * j], v[2 * j + 1]);
      }
      const u32 offset =
          G::kSwap ? 16 * square * kRunBytes + cell_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2)
                   : cell_offset(lane % 16, 2 * square + lane / 16);
      ptx::store_matrices<G::kSwap>(buffer + i / kSquares * kChunkBytes + offset, pairs);
    }
  }

  DG_DEVICE void copy_chunk(const OutputTile& tile, int chunk, const u8* buffer) const {
    constexpr int kRunCells = kRunBytes / 16;
    if (!holds(tile, chunk * G::kChunkCols)) return;
    const int2 first = chunk_corner(tile, chunk);
    constexpr int kLines = G::kSwap ? G::kChunkCols : 16;
    const int cells = min(tile.m_end - first.x, kLines) * kRunCells;
    u8* const origin =
        p.out + tile.group * p.out_group_bytes + first.x * p.out_row_bytes + 2ll * first.y;
#pragma unroll 1
    for (int i = lane; i < cells; i += 32) {
      const u32 line = u32(i) / kRunCells, cell = u32(i) % kRunCells;
      const uint4 values = *reinterpret_cast<const uint4*>(buffer + cell_offset(line, cell));
      if (first.y + 8 * cell < p.n && !is_hole(tile, first.x + line)) {
        *reinterpret_cast<uint4*>(origin + line * p.out_row_bytes + 16 * cell) = values;
      }
    }
    __syncwarp();
  }

  // Serves the rest: FP32, accumulation and unaligned rows. It is a loop, to keep the kernel
  // small; only the step out of the registers is unrolled.
  DG_DEVICE void store_general(const Acc& acc, const OutputTile& tile) const {
    constexpr int kSquares = G::kRowBlocks * kSquaresPerBlock;
    const int token = lane / 2, weight = lane % 2 * 8;
    const int m_end = min(tile.m_end, tile.m + G::kTileM);
    float* const square = reinterpret_cast<float*>(staging);
    const auto place_of = [&](u32 index) {
      const int2 at = corner(tile, index / kSquaresPerBlock, index % kSquaresPerBlock * 16);
      return make_int2(at.x + token, at.y + weight);
    };
    if (p.accumulate) {
#pragma unroll 1
      for (int index = 1; index < kSquares; ++index) {
        const int2 at = place_of(index);
        if (at.x < m_end && at.y < p.n) ptx::prefetch_line(address_of(tile, at));
      }
    }
    ptx::wait_stores_read<0>();
#pragma unroll 1
    for (int index = 0; index < kSquares; ++index) {
      const int2 at = place_of(index);
      const bool inside = at.x < m_end && at.y < p.n && holds(tile, 16 * index);
      if (!__any_sync(kAllLanes, inside)) continue;
      __syncwarp();
#pragma unroll
      for (int known = 0; known < kSquares; ++known) {
        if (known == index) stage_square(acc, known, square);
      }
      __syncwarp();
      const float* staged = &square[token * kSquareStride + weight];
      if (inside && !is_hole(tile, at.x)) write_eight(address_of(tile, at), staged, p.n - at.y);
    }
  }

  DG_DEVICE u8* address_of(const OutputTile& tile, int2 at) const {
    return p.out + tile.group * p.out_group_bytes + at.x * p.out_row_bytes +
           i64(at.y) * size_of(p.out_type);
  }

  // The two weights of each pair are swapped: see `Accumulators`.
  DG_DEVICE void stage_square(const Acc& acc, int index, float* square) const {
    const int first = index % kSquaresPerBlock * 8;
#pragma unroll
    for (int i = 0; i < 8 && first + i < G::kCols / 2; i += 2) {
      const int row = Acc::row(i, lane), col = Acc::col(i, lane);
      const float* v = &acc.values[index / kSquaresPerBlock][first + i];
      if constexpr (G::kSwap) {
        square[col * kSquareStride + (row ^ 1)] = v[0];
        square[(col + 1) * kSquareStride + (row ^ 1)] = v[1];
      } else {
        *reinterpret_cast<float2*>(&square[row * kSquareStride + col]) = make_float2(v[1], v[0]);
      }
    }
  }

  DG_DEVICE void write_eight(u8* address, const float* staged, int room) const {
    if (p.out_aligned && room >= 8) {
      float values[8];
      float pairs[8];
      load_eight(FloatType::kFp32, reinterpret_cast<const u8*>(staged), pairs);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = pairs[i ^ 1];
      if (p.accumulate) {
        float old[8];
        load_eight(p.out_type, address, old);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] += old[i];
      }
      return store_eight(p.out_type, address, values);
    }
#pragma unroll 1
    for (int i = 0; i < min(room, 8); ++i, address += size_of(p.out_type)) {
      const float value = staged[i ^ 1];
      store_one(p.out_type, address, p.accumulate ? value + load_one(p.out_type, address) : value);
    }
  }
};

}  // namespace dg
