"""What the indexer and the weight gradients hand to the driver, with no GPU."""

import pytest
import torch
from support.indexer_cases import decode

import dg_aot

pytestmark = pytest.mark.usefixtures("fake")


def test_a_page_s_scales_follow_its_values(fake):
    q, cache, *rest = decode(3, 2, 200, heads=32, page=32)
    dg_aot.paged_mqa_logits(q, cache, *rest)
    params = fake.launches[-1].params
    assert params.scales == cache.data_ptr() + 32 * 128 and params.scale_stride == 32 * 33
    assert (params.keys, params.groups, params.end_step, params.cleans) == (200, 1, 1, 1)


def test_a_weight_gradient_s_last_wave_takes_subtiles(fake):
    a, b = (dg_aot.quantize(torch.empty(2048, rows).T) for rows in (4608, 4096))
    dg_aot.gemm(a, (b.data, b.scale.T.contiguous().T))
    params = fake.launches[-1].params
    assert params.first_subtile == 18 * 16 // params.clusters * params.clusters
    assert params.scales_fill_cells
    dg_aot.gemm(a, (b.data, b.scale.contiguous()))
    assert not fake.launches[-1].params.scales_fill_cells


def test_a_weight_gradient_s_clusters_start_out_of_step_only_before_further_waves(fake):
    spreads = []
    for m in 128, 4608, 65536:
        dg_aot.gemm(*(dg_aot.quantize(torch.empty(256, rows).T) for rows in (m, 2048)))
        params = fake.launches[-1].params
        spreads.append(params.stagger_cycles * params.clusters)
    assert 0 == spreads[0] < spreads[1] < spreads[2] <= 32_000


def test_a_new_number_of_tokens_compiles_nothing(fake, monkeypatch):
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    before, out = dg_aot.stats(), torch.empty(256, 264)
    for tokens in 1, 48, 128, 129, 1001, 1024:
        a, b = (dg_aot.quantize(torch.empty(tokens, rows).T) for rows in out.shape)
        dg_aot.gemm(a, b, out=out, accumulate=True)
        assert fake.launches[-1].params.k_blocks == -(-tokens // 128)
    assert fake.launches[-1].params.out_is_wide and not fake.graphs
    assert all(dg_aot.stats()[name] == before[name] for name in ("tuned", "compiled"))
