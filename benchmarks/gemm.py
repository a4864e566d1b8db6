"""Times the dense and the experts' GEMMs beside DeepGEMM and cuBLASLt."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.gemm_calls import Lineup, contiguous, dense, masked
from benchmarks.records import Row, best, mean, ratios, worst
from benchmarks.suite import Case, Options, Precompiler, Suite, require_close
from benchmarks.timing import Chain, race

DENSE = (
    *((2112, 7168), (576, 7168), (24576, 1536), (32768, 512)),
    *((7168, 16384), (4096, 7168), (7168, 2048)),
)
_RAGGED = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))
_EXPERTS = ((4096, 7168), (7168, 2048))

# Time against M, on two shapes of the tables and two that their first calls tune. The Ms lie on
# both sides of the edges of tiles and buckets.
_SWEPT = ((4096, 12288), (24576, 4096), (5376, 4096), (3840, 15360))
_EDGES = (8, 16, 32, 48, 64, 80, 96, *range(128, 1024, 64), *range(1024, 2048, 128))
SWEPT_MS = sorted({1, 4, 2048, *_EDGES, *(edge + 1 for edge in _EDGES)})

_TOLERANCE = 2e-3
_PEERS = ("DeepGEMM", "cuBLASLt")
_TIMED_ALONE = ("dg_aot", "DeepGEMM", "DeepGEMM PDL")

_Maker = Callable[..., Lineup]


def _checked(lineup: Lineup, keeps: Callable[[str], bool]) -> Lineup:
    contenders = {name: each for name, each in lineup.contenders.items() if keeps(name)}
    for name, (call, error_of) in contenders.items():
        if error_of:
            require_close(name, error_of(call(0)), _TOLERANCE)
    return Lineup(contenders, lineup.copies)


def _measure(make: _Maker, least_calls: int, case: Case, options: Options) -> Iterator[Row]:
    left_out = "dg_aot row-major" if options.quick else None
    contenders, copies = _checked(make(options, *case), lambda name: name != left_out)
    length = max(copies, least_calls)
    times = race({name: Chain(call, length) for name, (call, _) in contenders.items()})
    alone = {}
    if not options.quick:
        calls = {name: contenders[name].call for name in _TIMED_ALONE if name in contenders}
        alone = race({name: Chain(call, 1, alone=True) for name, call in calls.items()}, 0.002)
    pairs = {
        "speed": (best(times, *_PEERS), times["dg_aot"]),
        "grouped": (best(times, *_PEERS), times.get("dg_aot grouped")),
        "alone": (best(alone, "DeepGEMM"), alone.get("dg_aot")),
        "row-major": (times.get("dg_aot row-major"), times["dg_aot"]),
    }
    yield Row(case, times | {f"{name} alone": time for name, time in alone.items()}, ratios(pairs))


def _sweep(case: Case, options: Options) -> Iterator[Row]:
    """All of one shape's Ms take turns together, so that they can be compared with each other."""
    swept = (*_TIMED_ALONE, "cuBLASLt")
    lineups = {m: _checked(dense(options, m, *case), swept.__contains__) for m in SWEPT_MS}
    chains = {
        (m, name): Chain(call, max(copies, 8))
        for m, (contenders, copies) in lineups.items()
        for name, (call, _) in contenders.items()
    }
    times, points = race(chains, 0.003), []
    for m, (contenders, _) in lineups.items():
        peer = best({name: times[m, name] for name in contenders}, *_PEERS)
        points.append(Row((m,), ratios=ratios({"speed": (peer, times[m, "dg_aot"])})))
    inversion, fewer, more = max(
        (times[m, "dg_aot"] / times[larger, "dg_aot"], m, larger)
        for m, larger in itertools.combinations(SWEPT_MS, 2)
    )
    found = {"speed": mean(points), "worst M": worst(points), "over a larger M": inversion}
    yield Row(
        case,
        {f"{name} at {m}": time for (m, name), time in times.items()},
        {name: round(ratio, 4) for name, ratio in found.items() if ratio},
        note=f"at {fewer} over {more}",
    )


def _compile_deep_gemm(make: _Maker, case: Case) -> None:
    make(Options(), *case).contenders["DeepGEMM"].call(0)
    torch.cuda.empty_cache()


def _compile_sweep(case: Case) -> None:
    for m in SWEPT_MS:
        _compile_deep_gemm(dense, (m, *case))


# DeepGEMM compiles for seconds on each shape.
_PRECOMPILERS = {
    make: Precompiler("deep_gemm", partial(_compile_deep_gemm, make), 12)
    for make in (dense, contiguous, masked)
}


def _dense(shapes: tuple[Case, ...], ms: Case, quick_ms: Case, least_calls: int = 8) -> Suite:
    """A case is M, N and K."""
    cases = [(m, n, k) for m in ms for n, k in shapes]
    measure = partial(_measure, dense, least_calls)
    return Suite(cases, measure, lambda case: case[0] in quick_ms, _PRECOMPILERS[dense])


def _experts(make: _Maker, sizes: tuple[Case, ...], quick_sizes: int) -> Suite:
    """A case is the groups, a group's mean rows, N and K."""
    cases = [(groups, m, n, k) for groups, m in sizes for n, k in _EXPERTS]
    quick, measure = sizes[-quick_sizes:], partial(_measure, make, 8)
    return Suite(cases, measure, lambda case: case[:2] in quick, _PRECOMPILERS[make])


SUITES = {
    "decode": _dense(DENSE, (1, 16, 64, 128), (1, 16, 128), least_calls=24),
    "mid": _dense(DENSE, (256, 512, 1024), (512,)),
    "prefill": _dense(DENSE, (4096,), (4096,)),
    "ragged": _dense(_RAGGED, (200, 300, 700, 1500), (300,)),
    "contiguous": _experts(contiguous, ((4, 8192), (8, 4096), (32, 256)), quick_sizes=2),
    "masked": _experts(masked, ((32, 20), (8, 64), (32, 192), (4, 256)), quick_sizes=3),
    "sweep": Suite(_SWEPT, _sweep, lambda _: False, Precompiler("deep_gemm", _compile_sweep, 4)),
}
