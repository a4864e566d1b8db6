// Quantising to block-scaled FP8, and back.
//
// A CTA works in passes of 32 rows by 128 columns. Eight lanes share a row, and each takes two
// runs of 8 values, so that every access covers whole 32-byte sectors.
#include "ordinary.cuh"  // too small for a cubin of its own
#include "ptx/launch.cuh"

namespace dg {

// Mirrored by `QuantizeParams` in dg_aot/runtime/quantize.py. Strides count elements.
struct Strided {
  u8* data;
  i64 group_stride, row_stride, col_stride;
};

struct QuantizeParams {
  Strided wide, narrow, scale;  // the floats, the FP8 values, and their scales
  i64 rows;
  int cols;
  FloatType type;
  int aligned;     // runs of 8 can move as vectors, in `wide` and in `narrow`
  int block_rows;  // 1 or 128
  int pow2_scales;
};

constexpr int kThreads = 256, kWarps = kThreads / 32, kPassRows = 32;
constexpr float kFp8Max = 448.0f, kSmallestScale = 0x1p-126f;

// Where a thread starts, when each CTA covers kRows by kCols of one group.
template <int kRows, int kCols, int kLanes = 8>
struct Spot {
  i64 group, row;
  int col;

  DG_DEVICE explicit Spot(const QuantizeParams& p) {
    const u32 across = ceil_div(p.cols, kCols), down = (p.rows + kRows - 1) / kRows;
    const u32 line = blockIdx.x / across;
    group = line / down;
    row = i64(line % down) * kRows + threadIdx.x / kLanes;
    col = blockIdx.x % across * kCols + threadIdx.x % kLanes * 8;
  }
};

DG_DEVICE u8* address_of(const Strided& s, int bytes, i64 group, i64 row, int col) {
  return s.data + (group * s.group_stride + row * s.row_stride + col * s.col_stride) * bytes;
}

DG_DEVICE float& scale_at(const QuantizeParams& p, i64 group, i64 row_block, int col) {
  return *reinterpret_cast<float*>(address_of(p.scale, 4, group, row_block, col / kScaleBlock));
}

// Unlike fmaxf, it keeps a NaN, so that bad input shows in the result.
DG_DEVICE float larger(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

template <int kLanes>
DG_DEVICE float largest_among(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = larger(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

DG_DEVICE float scale_for(const QuantizeParams& p, float largest) {
  const float scale = larger(largest / kFp8Max, kSmallestScale);
  if (!p.pow2_scales || scale != scale) return scale;
  // Any set bit of the fraction carries into the exponent.
  return __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
}

// The power-of-two scale of a type's largest values, some of which round up to 256 times this and
// so past the type's range. They stop at 240. No other scale gets this large.
DG_DEVICE constexpr float top_scale(FloatType type) {
  return type == FloatType::kFp16 ? 0x1p8f : 0x1p120f;
}

DG_DEVICE u32 at_most_240(u32 four) {
  const u32 overflows = (four & 0x7f7f7f7f) + 0x08080808 & 0x80808080;  // 256 is 0x78
  return four - (overflows >> 7);
}

// Eight neighbouring values of a row. Those outside the tensor are zeros.
struct Run {
  float values[8] = {};

  // When gated, each row of `wide` holds `cols` gates and then as many values.
  template <FloatType kType, bool kAligned, bool kGated = false>
  DG_DEVICE void load(const QuantizeParams& p, i64 group, i64 row, int col) {
    read<kType, kAligned>(p, group, row, col, 0);
    if constexpr (kGated) {
      Run up;
      up.read<kType, kAligned>(p, group, row, col, p.cols);
      gate(up);
    }
  }

  template <FloatType kType, bool kAligned>
  DG_DEVICE void read(const QuantizeParams& p, i64 group, i64 row, int col, int shift) {
    if constexpr (kAligned) {
      // Reading a neighbour in place of a missing run keeps the loads free of branches, and so
      // in flight together. Its values lie in the same block, or in one that is not stored.
      const i64 last_row = min(row, p.rows - 1);
      const int last_col = min(col, p.cols - 8) + shift;
      load_eight(kType, address_of(p.wide, size_of(kType), group, last_row, last_col), values);
    } else {
      // Shifting the values along keeps them in registers, in a loop that needs few others.
#pragma unroll 1
      for (int next = col; next < col + 8; ++next) {
#pragma unroll
        for (int i = 0; i < 7; ++i) values[i] = values[i + 1];
        const u8* address = address_of(p.wide, size_of(kType), group, row, next + shift);
        values[7] = row < p.rows && next < p.cols ? load_one(kType, address) : 0.0f;
      }
    }
  }

  // Becomes silu(this) * up.
  DG_DEVICE void gate(const Run& up) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = __fdividef(values[i], 1.0f + __expf(-values[i])) * up.values[i];
    }
  }

  DG_DEVICE float largest(float so_far) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) so_far = larger(so_far, fabsf(values[i]));
    return so_far;
  }

  template <FloatType kType, bool kAligned, bool kGated = false>
  DG_DEVICE void store(const QuantizeParams& p, i64 group, i64 row, int col, float scale) const {
    if (row >= p.rows || col >= p.cols) return;
    const float inverse = 1.0f / scale;
    // One Newton step turns the product into the correctly rounded quotient.
    const auto divide = [&](float value) {
      const float guess = value * inverse;
      return fmaf(-fmaf(guess, scale, -value), inverse, guess);
    };
    u32 words[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u16 pair;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(pair)
          : "f"(divide(values[2 * i + 1])), "f"(divide(values[2 * i])));
      words[i / 2] |= u32(pair) << (i % 2 * 16);
    }
    if (scale == top_scale(kGated ? FloatType::kFp32 : kType)) {
      words[0] = at_most_240(words[0]), words[1] = at_most_240(words[1]);
    }
    u8* address = address_of(p.narrow, 1, group, row, col);
    if (kAligned) {
      *reinterpret_cast<uint2*>(address) = make_uint2(words[0], words[1]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (col + i < p.cols) address[i] = u8(words[i / 4] >> (i % 4 * 8));
      }
    }
  }
};

template <bool kGated>
struct ByRows {
  static constexpr int kBlocks = kGated ? 1 : 2;  // side by side, for more loads in flight

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p) {
    const Spot<kPassRows, kBlocks * kScaleBlock> at(p);
    Run runs[2 * kBlocks];
    ptx::wait_for_preceding_kernel();
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      runs[i].load<kType, kAligned, kGated>(p, at.group, at.row, at.col + 64 * i);
    }
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; i += 2) {
      const int col = at.col + 64 * i;
      const float largest = runs[i].largest(runs[i + 1].largest(0.0f));
      const float scale = scale_for(p, largest_among<8>(largest));
      runs[i].store<kType, kAligned, kGated>(p, at.group, at.row, col, scale);
      runs[i + 1].store<kType, kAligned, kGated>(p, at.group, at.row, col + 64, scale);
      if (threadIdx.x % 8 == 0 && at.row < p.rows && col < p.cols) {
        scale_at(p, at.group, at.row, col) = scale;
      }
    }
  }
};

// For an input so small that only the delay counts: one run for each thread.
template <bool kGated>
struct ByFewRows {
  static constexpr int kLanes = kScaleBlock / 8;

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p) {
    const Spot<kThreads / kLanes, kScaleBlock, kLanes> at(p);
    Run run;
    ptx::wait_for_preceding_kernel();
    run.load<kType, kAligned, kGated>(p, at.group, at.row, at.col);
    const float scale = scale_for(p, largest_among<kLanes>(run.largest(0.0f)));
    run.store<kType, kAligned, kGated>(p, at.group, at.row, at.col, scale);
    if (threadIdx.x % kLanes == 0 && at.row < p.rows) scale_at(p, at.group, at.row, at.col) = scale;
  }
};

struct BySquares {
  static constexpr int kRuns = 2 * kScaleBlock / kPassRows;

  template <FloatType kType, bool kAligned>
  DG_DEVICE static void run(const QuantizeParams& p) {
    __shared__ float warp_largest[kWarps];
    const Spot<kScaleBlock, kScaleBlock> at(p);
    Run runs[kRuns];
    ptx::wait_for_preceding_kernel();
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs[i].load<kType, kAligned>(p, at.group, at.row + i / 2 * kPassRows, at.col + i % 2 * 64);
      largest = runs[i].largest(largest);
    }
    largest = largest_among<32>(largest);
    if (ptx::lane() == 0) warp_largest[threadIdx.x / 32] = largest;
    __syncthreads();
    const float scale = scale_for(p, largest_among<kWarps>(warp_largest[threadIdx.x % kWarps]));
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const i64 row = at.row + i / 2 * kPassRows;
      runs[i].store<kType, kAligned>(p, at.group, row, at.col + i % 2 * 64, scale);
    }
    if (threadIdx.x == 0) scale_at(p, at.group, at.row / kScaleBlock, at.col) = scale;
  }
};

template <class Form, FloatType kType>
DG_DEVICE void quantize_as(const QuantizeParams& p) {
  p.aligned ? Form::template run<kType, true>(p) : Form::template run<kType, false>(p);
}

template <class Form>
DG_DEVICE void quantize(const QuantizeParams& p) {
  ptx::admit_next_kernel();
  if (p.type == FloatType::kBf16) return quantize_as<Form, FloatType::kBf16>(p);
  if (p.type == FloatType::kFp16) return quantize_as<Form, FloatType::kFp16>(p);
  quantize_as<Form, FloatType::kFp32>(p);
}

DG_DEVICE float widen_fp8(u8 bits) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bits)));
  return widen(FloatType::kFp16, u16(pair));
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    dg_aot_quantize_rows(const __grid_constant__ QuantizeParams p) {
  quantize<ByRows<false>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 8)
    dg_aot_quantize_few_rows(const __grid_constant__ QuantizeParams p) {
  quantize<ByFewRows<false>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 6)
    dg_aot_quantize_few_gated(const __grid_constant__ QuantizeParams p) {
  quantize<ByFewRows<true>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    dg_aot_quantize_gated(const __grid_constant__ QuantizeParams p) {
  quantize<ByRows<true>>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    dg_aot_quantize_squares(const __grid_constant__ QuantizeParams p) {
  quantize<BySquares>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    dg_aot_dequantize(const __grid_constant__ QuantizeParams p) {
  const Spot<kPassRows, 2 * kScaleBlock> at(p);
  ptx::admit_next_kernel();
  ptx::wait_for_preceding_kernel();
  if (at.row >= p.rows) return;
  const i64 scale_row = p.block_rows == 1 ? at.row : at.row / kScaleBlock;
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    const int col = at.col + 64 * run;
    if (col >= p.cols) return;
    const float scale = scale_at(p, at.group, scale_row, col);
    const u8* source = address_of(p.narrow, 1, at.group, at.row, col);
    u8* destination = address_of(p.wide, size_of(p.type), at.group, at.row, col);
    if (p.aligned) {
      const u64 bits = *reinterpret_cast<const u64*>(source);
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = widen_fp8(u8(bits >> (8 * i))) * scale;
      store_eight(p.type, destination, values);
    } else {
#pragma unroll 1
      for (int i = 0; i < min(8, p.cols - col); ++i) {
        const float value = widen_fp8(source[i * p.narrow.col_stride]) * scale;
        store_one(p.type, destination + i * size_of(p.type), value);
      }
    }
  }
}

}  // namespace dg
