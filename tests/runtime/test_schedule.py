"""What must hold of a launch for any size, since a wrong grid would hang the GPU."""

from hypothesis import given, settings
from hypothesis import strategies as st
from support import PROJECT

from dg_aot.gpus import H100, Gpu
from dg_aot.matmul.problem import MAX_SIZE, OPS, Problem, Signature
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.matmul.schedule import Planner, plan_schedule
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.cost import rank, resident_clusters
from dg_aot.matmul.sm90.space import generic_configs, search_space
from dg_aot.sizes import round_up
from dg_aot.tables.sharing import share
from dg_aot.tables.tuned import read_tables

SIZES = st.integers(1, 300) | st.integers(1, 10**5) | st.just(MAX_SIZE)


@settings(max_examples=300)
@given(
    op=st.sampled_from(OPS),
    m=SIZES,
    n=SIZES,
    cells=st.integers(1, 4000),
    groups=st.integers(1, 1024),
    sms=st.integers(1, 144),
    whole_k=st.booleans(),
)
def test_a_generic_kernel_serves_any_problem_on_any_gpu(op, m, n, cells, groups, sms, whole_k):
    layout = ROW_LAYOUTS[op]
    n, groups = round_up(n, layout.n_multiple), 1 if layout.is_dense else groups
    problem, gpu = Problem(op, m, n, 16 * cells, groups, m), Gpu("any", sms)
    config = next(
        iter(rank(generic_configs(), problem.signature.typical_problem(), gpu, whole_k=whole_k))
    )
    plan = plan_schedule(config, problem, resident_clusters(config, gpu))
    assert config.split_k <= (1 if whole_k else problem.k_blocks)
    assert 0 < plan.clusters * config.cluster_size <= sms
    assert plan.band > 0 and plan.prefetch_blocks >= 0


@given(
    config=st.sampled_from([each for each in generic_configs() if not each.is_gated]),
    n=st.integers(1, 9000),
    first=st.integers(1, 3000),
    may_load_early=st.booleans(),
)
def test_a_kept_schedule_is_the_one_for_each_m(config, n, first, may_load_early):
    planner = Planner(config, 132 // config.cluster_size, may_load_early)
    for m in *range(1, 200), *range(first, first + 300, 7):
        problem = Problem("gemm", m, n, 8192)
        fresh = plan_schedule(config, problem, 132 // config.cluster_size, may_load_early)
        assert planner.plan(problem) == fresh


@settings(max_examples=300)
@given(
    m=st.integers(1, 3000), n=st.integers(1, 9000), sms=st.integers(2, 132), shares=st.booleans()
)
def test_a_wave_of_subtiles_covers_each_tile_once(m, n, sms, shares):
    config, problem = Config(128, 256, 2, 3, 1 + shares), Problem("gemm", m, n, 256)
    plan = plan_schedule(config, problem, sms // (1 + shares))
    items = -(-m // config.cluster_tile_m) * -(-n // config.cluster_tile_n)
    clusters, whole = plan.clusters, min(plan.first_subtile, items)
    waves = -(-(whole + 2 * (items - whole)) // clusters)
    assert waves == -(-items // clusters)
    assert whole == items or (whole % clusters == 0 and 2 * (items - whole) <= clusters)


def test_few_rows_keep_few_experts_busy():
    cases = ("grouped", 5), ("grouped", 900), ("contiguous", 384), ("masked", 1)
    assert [Problem(op, m, 8, 16, 96).busy_groups for op, m in cases] == [8, 96, 4, 96]


def test_every_config_of_the_space_keeps_its_name():
    assert all(Config.parse(config.name) == config for config in search_space())
    assert len(set(search_space())) == len(search_space()) > len(generic_configs())


def test_every_tuning_result_belongs_to_a_shipped_table():
    tables = read_tables([PROJECT / "shapes"])
    tuned = dict(tables.tuned)
    assert set(tuned[Gpu("NVIDIA H200", 132)]) | set(tuned[H100]) <= set(tables.steps())


def test_signatures_share_a_kernel_only_where_that_costs_little():
    a, b = generic_configs()[:2]
    near, far = Signature("gemm", 8, 16, 8), Signature("gemm", 8, 16, 16)
    assert share({near: {a: 100, b: 100.2}}, [b]) == {near: b}
    assert share({far: {a: 100, b: 103}}, [b]) == {far: a}
