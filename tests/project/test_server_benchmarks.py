"""How the servers' benchmarks start, time and report their engines. No server is needed."""

import os
import sys
from functools import partial

import pytest
from support import PROJECT, made_up_engine

sys.path.append(str(PROJECT))
from benchmarks import runner, server
from benchmarks.server_probe import covered
from benchmarks.server_race import race
from benchmarks.suite import Options


@pytest.mark.slow
def test_a_race_outlives_engines_that_fail_or_are_late(tmp_path, capsys):
    kinds = "sound", "fails to start", "fails at b", "dies at a", "late"
    starts = {kind: (partial(made_up_engine.start, kind), tmp_path / kind) for kind in kinds}
    found = race(starts, ["a", "b"], rounds=3, start_limit_s=30)
    # An engine's times count its turns, and the first of each measure only warms it up.
    assert found == {"sound": {"a": 3, "b": 7}, "fails at b": {"a": 3}, "dies at a": {}}
    assert "late: the start failed: it did not answer in time" in capsys.readouterr().out
    for kind in kinds:
        with pytest.raises(ProcessLookupError):
            os.kill(int((tmp_path / kind).read_text().split()[0]), 0)


def test_engines_of_several_models_start_together_and_each_model_gets_its_rows(
    monkeypatch, tmp_path
):
    times, waves = {"dg_aot": 2, "default": 3, "CUTLASS": 2.5}, []

    def timed(starts, measures, *_):
        waves.append({key: start.args[1] for key, (start, _) in starts.items()})
        started = [key for key in starts if key != ("Qwen3-30B-A3B", "CUTLASS")]
        return {key: dict.fromkeys(measures, times[key[1]]) for key in started}

    monkeypatch.setattr(server, "race", timed)
    options = Options(tmp_path, only="steps Qwen3-(8B|30B-A3B)($|,)", kernels=times, at_once=7)
    suite = runner.plan(["server"], options)["server.steps"]
    suite.prepare(suite.cases, options)
    first, *_ = suite.measure(suite.cases[0], options)
    assert first.case == ("Qwen3-8B", "graph at 1") and first.note == "6 layers"
    assert first.ratios == {"speed": 1.25, "over the default": 1.5}
    rows = suite.measure(suite.cases[1], options)
    assert next(rows).ratios["speed"] == 1.5 and len(waves) == 1
    with pytest.raises(RuntimeError, match="missing for CUTLASS"):
        list(rows)
    list(suite.measure(suite.cases[2], options))
    assert [[setup.is_compiled for setup in wave.values()] for wave in waves] == [
        [True] * 6,
        [False] * 6,
    ]


def test_kernels_that_overlap_count_once():
    assert covered([(5, 6), (0, 2), (1, 3), (1.5, 2)]) == 4
