// The epilogue that applies the gate. It quantises the result for the down projection, unless the
// kernel does not promote: that one's tokens are floats, or need a scale for their whole row.
//
// It first rounds the gate and the up value to `out_type`, which is BF16 or FP32, so its bits are
// those of a GEMM into that type and the gated `quantize` behind it.
#pragma once

#include "gemm/epilogue/quantize_columns.cuh"
#include "gemm/epilogue/quantize_rows.cuh"

namespace dg {

template <class G, bool kSwap = G::kSwap, bool kQuantizes = G::Scaling::kPromotes>
struct GateForm : QuantizeRows<G> {};
template <class G>
struct GateForm<G, true, true> : QuantizeColumns<G> {};
template <class G>
struct GateForm<G, true, false> : StoreColumns<G> {};

template <class G>
class GateEpilogue : public EpilogueBase {
  using Form = GateForm<G>;

 public:
  // Of `staging_ring`, which says when all warps' maxima are there.
  static constexpr int kStagingSlots = 2, kArrivals = G::kSplitK > 1 ? 1 : 32 * G::kMathWarps;

  DG_DEVICE GateEpilogue(const GemmParams& p, SharedStorage<G>& shared, int warp)
      : p(p), shared(shared), warp(warp) {}

  template <class Factors>
  DG_DEVICE void store(Accumulators<G>& acc, const OutputTile& tile, Factors factors,
                       RingPosition<2> at, bool) const {
    if (!Form::has_tokens(tile, warp)) return;
    const Gate& gate = G::all_of(p).gating.gate;
    float results[Form::kResults] = {}, largest[4] = {};
    const auto finish = [&](int i, float result) {
      results[i] = result, largest[i % 4] = larger(largest[i % 4], fabsf(result));
    };
    // The usual case is one run of code, so that its other work hides behind the special functions.
    if (p.out_type == FloatType::kBf16 && gate.kind == Gate::kSilu) {
      for_each(acc, tile, [&](int i, float g, float u) {
        round_both(FloatType::kBf16, g, u);
        finish(i, gate.apply<true>(g, u));
      });
    } else {
      if (p.out_type == FloatType::kBf16) {
        for_each(acc, tile, [](int, float& g, float& u) { round_both(FloatType::kBf16, g, u); });
      }
      if (__builtin_expect(gate.kind == Gate::kSitu, false)) {
        for_each(acc, tile, [&](int, float& g, float& u) { gate.apply_situ(g, u); });
      }
      for_each(acc, tile, [&](int i, float g, float u) { finish(i, gate.apply(g, u)); });
    }
    Form::store(p, shared, warp, results, largest, tile, factors, at);
  }

 private:
  const GemmParams& p;
  SharedStorage<G>& shared;
  const int warp;

  DG_DEVICE static void round_both(FloatType type, float& gate, float& up) {
    gate = round_to(type, gate), up = round_to(type, up);
  }

  template <class Step>
  DG_DEVICE static void for_each(Accumulators<G>& acc, const OutputTile& tile, Step step) {
#pragma unroll
    for (int first = 0; first < Form::kResults; first += 16) {
      if (Form::lacks(first, tile)) continue;
#pragma unroll
      for (int i = first; i < first + 16; ++i) {
        if (i < Form::kResults) step(i, Form::gate(acc, i), Form::up(acc, i));
      }
    }
  }
};

}  // namespace dg
