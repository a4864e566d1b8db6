// One CTA's unit of work.
#pragma once

#include "ptx/launch.cuh"

namespace dg {

// A range of blocks of K.
struct alignas(8) KRange {
  int first, end;

  DG_DEVICE int blocks() const { return end - first; }
};

// Where a tile's results go, which is all that an epilogue knows of it.
struct alignas(16) OutputTile {
  static constexpr int kSubtile = 1, kHoles = 2, kSpoiled = 4;

  short group;  // of `a` and `out`; negative once the work is done
  short flags;
  int m, n;   // the first token and the first weight
  int m_end;  // tokens from here on belong to another group, or to none

  // Only its first kSubtileN weights count, or in a gated kernel only its second 64 tokens.
  DG_DEVICE bool is_subtile() const { return flags & kSubtile; }
  // Some of its rows before `m_end` are padding.
  DG_DEVICE bool has_holes() const { return flags & kHoles; }
  // Its rows' routing is bad, so they become NaN.
  DG_DEVICE bool is_spoiled() const { return flags & kSpoiled; }
};

struct Tile : OutputTile {
  KRange k;  // what it sums over; empty only where the scheduler has kHasEmptyTiles
};

DG_DEVICE OutputTile uniform(const OutputTile& tile) {
  using ptx::uniform;
  return {short(uniform(tile.group)), short(uniform(tile.flags)), uniform(tile.m),
          uniform(tile.n), uniform(tile.m_end)};
}

}  // namespace dg
