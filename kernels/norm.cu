// Adds the residual, normalises each row by its root mean square, and quantises it.
//
// A CTA holds a row in its registers. Squares are summed in chunks of 256 columns, and then over
// the chunks, so a row's bits do not depend on how many threads share it.
#include "common/eight.cuh"
#include "quantize/forms.cuh"

namespace dg {

// Both are mirrored in dg_aot/ops/norm/spec.py. Strides count elements.
enum class Scales : int { kNone, kBlocks, kNarrowBlocks, kRows, kGiven };

struct NormParams {
  const u8 *x, *residual, *weight;  // `residual` and `sum` may be null together
  u8 *sum, *floats, *fp8;           // all contiguous; `floats` may be null
  float* scale;
  i64 x_stride, residual_stride, scale_row_stride, scale_col_stride;
  int cols;
  FloatType type, weight_type;
  Scales scales;
  int pow2_scales;
  // A few rows are bound by one SM's instructions. Then 2^slice_shift CTAs each sum a whole row,
  // and finish only a slice of it.
  int slice_shift;
  float eps, weight_offset, inverse_cols;
  Prefetch next;
};

constexpr int kChunk = 256, kMostThreads = 1024;

DG_DEVICE void add(FloatType type, Eight& to, const Eight& other) {
  if (type == FloatType::kFp32) {
    float these[8], those[8];
    to.widen(type, these), other.widen(type, those);
#pragma unroll
    for (int i = 0; i < 8; ++i) these[i] += those[i];
    return to.round_from(type, these);
  }
  const auto add_pair = [&](u32& a, u32 b) {
    if (type == FloatType::kBf16) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if (type == FloatType::kFp16) asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  };
  add_pair(to.cells[0].x, other.cells[0].x), add_pair(to.cells[0].y, other.cells[0].y);
  add_pair(to.cells[0].z, other.cells[0].z), add_pair(to.cells[0].w, other.cells[0].w);
}

// A thread's part of a row: kHeld vectors of 8 values. In place of one past the row's end it takes
// the last, which keeps the loads free of branches. That changes no maximum, and is never stored.
template <FloatType kType, int kHeld>
class RowPart {
  static constexpr int kBytes = kType == FloatType::kFp32 ? 4 : 2;
  static constexpr bool kIsFew = kHeld == 1;

 public:
  DG_DEVICE explicit RowPart(const NormParams& p)
      : p(p), row(blockIdx.x >> (kIsFew ? p.slice_shift : 0)) {}

  DG_DEVICE void run() {
    // Four neighbouring warps have a scheduler each.
    const bool finishes =
        !kIsFew || !((ptx::uniform(threadIdx.x / 128) ^ blockIdx.x) & (1 << p.slice_shift) - 1);
    const u8* const x = p.x + row * p.x_stride * kBytes;
    const u8* const residual = p.residual ? p.residual + row * p.residual_stride * kBytes : x;
    if (kIsFew && finishes) ptx::prefetch_line(weight_at(0));
    if (kIsFew) ptx::prefetch_line(residual + read_col(0) * kBytes);
    compute_now(x + read_col(0) * kBytes), compute_now(residual + read_col(0) * kBytes);
    ptx::wait_for_preceding_kernel();
    Eight weight, added[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i].load_if(true, kType, x + read_col(i) * kBytes);
    if (kIsFew) {
      added[0].load_if(p.residual, kType, residual + read_col(0) * kBytes);
      weight.load_if(finishes, p.weight_type, weight_at(0));
      __syncwarp();  // or the compiler puts some loads off
    }
    if (p.residual) {
#pragma unroll
      for (int i = 0; i < kHeld && !kIsFew; ++i) {
        added[i].load_if(true, kType, residual + read_col(i) * kBytes);
      }
#pragma unroll
      for (int i = 0; i < kHeld; ++i) add(kType, held[i], added[i]);
      if (finishes) store_floats(p.sum);
    }
    share_squares();
    if (!finishes) return;
    const float factor = rsqrtf(fmaf(all_squares(), p.inverse_cols, p.eps));
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (!kIsFew) weight.load_if(true, p.weight_type, weight_at(i));
      normalize(i, factor, weight);
    }
    if (p.floats) store_floats(p.floats);
    if (p.scales == Scales::kBlocks) return quantize_blocks<kScaleBlock>();
    if (p.scales == Scales::kNarrowBlocks) return quantize_blocks<kNarrowBlock>();
    if (p.scales != Scales::kNone) quantize_row();
  }

 private:
  const NormParams& p;
  const u32 row;
  Eight held[kHeld];

  DG_DEVICE static u32 col(int i) { return 8 * (threadIdx.x + i * blockDim.x); }
  DG_DEVICE u32 read_col(int i) const { return min(col(i), p.cols - 8); }
  DG_DEVICE bool exists(int i) const { return col(i) < p.cols; }
  DG_DEVICE u8* own(u8* result, int i, int bytes) const {
    return result + u64(row) * u32(p.cols * bytes) + col(i) * bytes;
  }
  DG_DEVICE const u8* weight_at(int i) const {
    return p.weight + read_col(i) * size_of(p.weight_type);
  }

  DG_DEVICE void store_floats(u8* result) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i].store_if(exists(i), kType, own(result, i, kBytes));
  }

  DG_DEVICE Vector8 widened(int i) const {
    Vector8 vector;
    held[i].widen(kType, vector.values);
    return vector;
  }

  DG_DEVICE static float* chunk_squares() {
    __shared__ float squares[kHeld * kMostThreads / 32];
    return squares;
  }

  DG_DEVICE void share_squares() {
    float sums[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const Vector8 vector = widened(i);
      float two[2] = {};
#pragma unroll
      for (int v = 0; v < 8; ++v) two[v % 2] = fmaf(vector.values[v], vector.values[v], two[v % 2]);
      sums[i] = sum_among<32>(exists(i) ? two[0] + two[1] : 0.0f);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (ptx::lane() == 0) chunk_squares()[col(i) / kChunk] = sums[i];
    }
    __syncthreads();
  }

  DG_DEVICE float all_squares() const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (const int chunk = 32 * i + ptx::lane(); chunk * kChunk < p.cols) {
        sum += chunk_squares()[chunk];
      }
    }
    return sum_among<32>(sum);
  }

  // The result is rounded once, to the type of x. That is what is quantised.
  DG_DEVICE void normalize(int i, float factor, const Eight& weight) {
    Vector8 vector = widened(i);
    float weights[8];
    weight.widen(p.weight_type, weights);
#pragma unroll
    for (int v = 0; v < 8; ++v) {
      vector.values[v] = vector.values[v] * factor * (weights[v] + p.weight_offset);
    }
    held[i].round_from(kType, vector.values);
  }

  DG_DEVICE void store_fp8(int i, const Vector8& vector, float scale) const {
    u32 words[2];
    to_fp8(kType, vector.values, scale, words);
    if (exists(i)) *reinterpret_cast<uint2*>(own(p.fp8, i, 1)) = make_uint2(words[0], words[1]);
  }

  template <int kWidth>
  DG_DEVICE void quantize_blocks() const {
    float* const scales = p.scale + row * p.scale_row_stride;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const Vector8 vector = widened(i);
      const float scale = scale_for(largest_among<kWidth / 8>(vector.largest(0.0f)), p.pow2_scales);
      store_fp8(i, vector, scale);
      if (col(0) % kWidth == 0 && exists(i)) scales[col(i) / kWidth * p.scale_col_stride] = scale;
    }
  }

  DG_DEVICE void quantize_row() const {
    const bool is_given = p.scales == Scales::kGiven;
    const float scale = is_given ? *p.scale : scale_for(largest_in_row(), p.pow2_scales);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      Vector8 vector = widened(i);
      if (is_given) vector.clamp(512.0f * fabsf(scale));  // so that no quotient overflows
      store_fp8(i, vector, scale);
    }
    if (!is_given && threadIdx.x == 0) p.scale[row * p.scale_row_stride] = scale;
  }

  // It takes all of the CTA's warps, so such rows have no slices.
  DG_DEVICE float largest_in_row() const {
    __shared__ float warp_largest[kMostThreads / 32];
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) largest = widened(i).largest(largest);
    largest = largest_in_warp(largest);
    if (ptx::lane() == 0) warp_largest[threadIdx.x / 32] = largest;
    __syncthreads();
    return largest_in_warp(ptx::lane() < blockDim.x / 32 ? warp_largest[ptx::lane()] : 0.0f);
  }
};

template <int kHeld>
DG_DEVICE void normalize_rows(const NormParams& p) {
  ptx::launch_dependents();
  if (p.next.first_cta && blockIdx.x >= p.next.first_cta) return prefetch(p.next);
  if (p.type == FloatType::kBf16) return RowPart<FloatType::kBf16, kHeld>(p).run();
  if (p.type == FloatType::kFp16) return RowPart<FloatType::kFp16, kHeld>(p).run();
  RowPart<FloatType::kFp32, kHeld>(p).run();
}

extern "C" __global__ void __launch_bounds__(kMostThreads, 1)
    dg_aot_norm_few_rows(const __grid_constant__ NormParams p) {
  normalize_rows<1>(p);
}

extern "C" __global__ void __launch_bounds__(kMostThreads, 1)
    dg_aot_norm_rows(const __grid_constant__ NormParams p) {
  normalize_rows<2>(p);
}

}  // namespace dg
