"""What a launch asks of the driver, on a stand-in for it."""

import pytest
from support.fake_driver import FakeDriver, cuda, launch_gemm

from dg_aot.cuda.driver import device_at
from dg_aot.cuda.timing import Stopwatch
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.sm90.config import Config
from dg_aot.tuning.scratch import Scratch

DECODE = Problem("gemm", 16, 7168, 2048)


@pytest.fixture(autouse=True)
def fake(monkeypatch):
    fake = FakeDriver(monkeypatch.setattr)
    yield fake
    fake.forget()


def launch(problem, config="m128n96-w2-s6-overlap", stream=0):
    launch_gemm(Config.parse(config), problem, stream=stream)


@pytest.mark.parametrize(("version", "is_dependent"), [(12020, False), (12030, True)])
def test_launches_are_dependent_only_where_graphs_can_hold_them(
    fake, monkeypatch, version, is_dependent
):
    monkeypatch.setattr(cuda, "CUDA_VERSION", 12090)
    fake.version = version
    launch(DECODE)
    assert [launched.is_dependent for launched in fake.launches] == [is_dependent]


def capture_two_behind_an_ordinary_kernel(*config):
    def work(stream):
        scratch.ordinary_chain(1)(stream)
        launch(DECODE, *config, stream=stream)
        launch(DECODE, *config, stream=stream)

    with device_at(0).current(), Scratch(device_at(0), [DECODE]) as scratch, Stopwatch() as watch:
        watch.record(work)


def test_in_a_graph_a_gemm_starts_early_only_behind_one_of_ours(fake):
    capture_two_behind_an_ordinary_kernel()
    assert [launched.is_dependent for launched in fake.launches] == [False, True]


@pytest.mark.parametrize(
    "config", ["m16n64-w1-s10-swap-overlap-half", "m16n64-w1-s16-swap-overlap"]
)
def test_ctas_that_start_early_get_an_sm_each(fake, config):
    capture_two_behind_an_ordinary_kernel(config)
    late, early = (launched.smem_bytes for launched in fake.launches)
    assert late == Config.parse(config).smem_bytes <= early and 2 * early > 228 << 10


@pytest.mark.parametrize(
    ("m", "k", "config", "is_late", "keep_pace"),
    [
        (320, 12288, "m128n96-w2-s6-overlap", True, True),
        (448, 12288, "m128n128-w2-s5", True, False),
        (700, 12288, "m128n96-w2-s6-overlap", True, False),
        (448, 12288, "m128n128-w2-s5-c2x1", False, False),
        (320, 1024, "m128n96-w2-s6-overlap", False, False),
        (128, 12288, "m128n96-w2-s6-overlap", False, False),
    ],
)
def test_ctas_that_share_weights_without_a_cluster_start_late(
    fake, m, k, config, is_late, keep_pace
):
    launch(Problem("gemm", m, 4096, k), config)
    (launched,) = fake.launches
    assert (not launched.is_dependent, launched.params.keep_pace) == (is_late, keep_pace)


@pytest.mark.parametrize(
    ("m", "n", "heights"),
    [
        (256, 960, [128, 96]),
        (257, 1000, [128, 1, 96, 40]),
        (5, 7, [5, 7]),
        (300, 96, [128, 44, 96]),
    ],
)
def test_the_last_rows_of_an_operand_get_a_box_that_ends_with_them(fake, m, n, heights):
    launch(Problem("gemm", m, n, 512))
    assert [box[1] for box in fake.boxes if box[0] == 128] == heights
