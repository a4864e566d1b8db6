// The policies that a format can name. The prelude picks two, as DG_WEIGHTS and DG_SCALING.
#pragma once

#include "gemm/scales/blocks.cuh"
#include "gemm/scales/blocks_and_rows.cuh"
#include "gemm/scales/narrow.cuh"
#include "gemm/scales/rows.cuh"
#include "gemm/weights/fp8.cuh"
#include "gemm/weights/mxfp4.cuh"
