// What a hyper-connection needs ahead of its norm: a thin TF32 product of BF16 rows, and each row's
// sum of squares. It is bound by reading the rows, so warps load straight into their registers.
#include "ptx/copy.cuh"
#include "ptx/launch.cuh"

namespace dg {

// Mirrored in dg_aot/ops/prenorm/spec.py. Strides count elements.
struct PrenormParams {
  const u16* a;
  const float* b;
  float *out, *squares;  // [splits, m, n] and [splits, m], both contiguous
  i64 a_stride, b_stride;
  int m, n, k, splits;
};

// A CTA takes a tile of the result over one split of K, and its warps take that in turns of kStep.
constexpr int kRows = 64, kCols = 24, kStep = 32, kWarps = 8;

struct WarpSums {
  float products[kRows / 16][kCols / 8][4] = {}, squares[kRows / 8] = {};

  // A lane holds 8 neighbouring values of K. Any order of K will do, if both operands share it.
  DG_DEVICE void add(int tile, const uint4 (&rows)[2], const u32 (&cols)[kCols / 8][8]) {
    const u32 pairs[2][4] = {{rows[0].x, rows[0].y, rows[0].z, rows[0].w},
                             {rows[1].x, rows[1].y, rows[1].z, rows[1].w}};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 a[4] = {pairs[0][i] << 16, pairs[1][i] << 16, pairs[0][i] & 0xffff0000,
                        pairs[1][i] & 0xffff0000};
#pragma unroll
      for (int v = 0; v < 4; ++v) {
        float& sum = squares[2 * tile + v % 2];
        sum = fmaf(__uint_as_float(a[v]), __uint_as_float(a[v]), sum);
      }
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) {
        float(&d)[4] = products[tile][j];
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(cols[j][2 * i]),
              "r"(cols[j][2 * i + 1]));
      }
    }
  }
};

DG_DEVICE u32 to_tf32(float value) {
  u32 bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, 1)
    dg_aot_prenorm(const __grid_constant__ PrenormParams p) {
  extern __shared__ float shares[][kRows][kCols + 1];  // each warp's, with the squares last
  const int warp = ptx::uniform(threadIdx.x / 32), line = ptx::lane() / 4, part = ptx::lane() % 4;
  const u32 across = ceil_div(p.n, kCols), split = blockIdx.x / across % p.splits;
  const int first_row = blockIdx.x / across / p.splits * kRows;
  const int first_col = blockIdx.x % across * kCols;
  const int rows = min(p.m - first_row, kRows), cols = min(p.n - first_col, kCols);
  const int steps = p.k / kStep, share = steps / p.splits, more = steps % p.splits;
  const int first = split * share + min(int(split), more), count = share + (split < more);
  // Reads are clamped to the last row, whose copies reach only results that are never stored.
  const u16* a = p.a + first_row * p.a_stride + (first + warp) * kStep + 8 * part;
  const float* b = p.b + first_col * p.b_stride + (first + warp) * kStep + 8 * part;
  WarpSums sums;
  ptx::launch_dependents();
  ptx::wait_for_preceding_kernel();
  uint4 next_rows[kRows / 8];
  float next_cols[kCols / 8][8];
  const auto load_next = [&] {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const u32 row = min(8 * i + line, rows - 1);
      next_rows[i] = *reinterpret_cast<const uint4*>(a + u64(row) * u32(p.a_stride));
    }
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) {
      const float* const from = b + u64(min(8 * j + line, cols - 1)) * u32(p.b_stride);
      load_eight(FloatType::kFp32, reinterpret_cast<const u8*>(from), next_cols[j]);
    }
    a += kWarps * kStep, b += kWarps * kStep;
  };
  if (warp < count) load_next();
#pragma unroll 1
  for (int step = warp; step < count; step += kWarps) {
    uint4 values[kRows / 16][2];
    u32 weights[kCols / 8][8];
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) values[i / 2][i % 2] = next_rows[i];
#pragma unroll
    for (int i = 0; i < kCols; ++i) weights[i / 8][i % 8] = to_tf32(next_cols[i / 8][i % 8]);
    if (step + kWarps < count) load_next();
    // Registers hold too few loads to keep DRAM busy. Further ahead, L2 would lose the lines again.
    if (const int later = step - warp + 2 * kWarps + 2 * part; later < count) {
      const int row = first_row + min(8 * warp + line, rows - 1);
      ptx::prefetch_line(p.a + row * p.a_stride + (first + later) * kStep);
    }
#pragma unroll
    for (int tile = 0; tile < kRows / 16; ++tile) {
      if (16 * tile < rows) sums.add(tile, values[tile], weights);
    }
  }
#pragma unroll
  for (int i = 0; i < kRows / 8; ++i) {
    if (warp >= count || 8 * i >= rows) break;
    float* const row = shares[warp][8 * i + line];
#pragma unroll
    for (int v = 0; v < kCols / 4; ++v) {
      row[v / 2 * 8 + 2 * part + v % 2] = sums.products[i / 2][v / 2][i % 2 * 2 + v % 2];
    }
    float squares = sums.squares[i];
    squares += __shfl_xor_sync(kAllLanes, squares, 1);
    squares += __shfl_xor_sync(kAllLanes, squares, 2);
    if (part == 0) row[kCols] = squares;
  }
  __syncthreads();
  // A lane adds up one column, or the squares, four rows at a time.
  const int col = min(ptx::lane(), kCols), stride = col == kCols ? 1 : p.n;
  const i64 out_row = i64(split) * p.m + first_row;
  float* const to = col == kCols ? p.squares + out_row : p.out + out_row * p.n + first_col + col;
  const bool stores = col < cols || (ptx::lane() == kCols && first_col == 0);
#pragma unroll 1
  for (int row = warp; row < rows; row += 4 * kWarps) {
    float totals[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kWarps; ++i) {
      if (i / 4 < count) totals[i % 4] += shares[i / 4][row + i % 4 * kWarps][col];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (stores && row + i * kWarps < rows) to[(row + i * kWarps) * stride] = totals[i];
    }
  }
}

}  // namespace dg
