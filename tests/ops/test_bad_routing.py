"""Bad routing is an error: at once on the CPU, and from the next call on a GPU."""

import pytest
import torch
from support import assert_close, captured, operand, product, same_bits, weight
from support.bad_routings import BAD_ROUTINGS, routed_call

import dg_aot


def assert_next_call_raises(message):
    torch.cuda.synchronize()
    with pytest.raises(dg_aot.RoutingError, match=message):
        dg_aot.quantize(torch.ones(1, 128))
    dg_aot.quantize(torch.ones(1, 128))  # each fault is raised once


@pytest.mark.parametrize(("op", "values", "message"), BAD_ROUTINGS)
def test_a_check_names_the_first_bad_index(device, monkeypatch, op, values, message):
    if device == "cuda":
        monkeypatch.setenv("DG_AOT_CHECK", "1")
    call, guarded = routed_call(op)
    with pytest.raises(dg_aot.RoutingError, match=message):
        call(torch.tensor(values))
    assert (guarded.out == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "values", "message"), BAD_ROUTINGS)
def test_a_gpu_writes_nan_and_the_next_call_raises(op, values, message):
    with torch.device("cuda"):
        call, guarded = routed_call(op)
        call(torch.tensor(values))
        assert_next_call_raises(f"earlier {op}_gemm .*{message}")
    blocks = guarded.out.isnan().view(-1, 128 * 136)
    assert guarded.is_intact() and torch.equal(blocks.any(1), blocks.all(1))
    assert blocks.any() if op == "contiguous" else blocks.all()


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["masked", "grouped", "k_grouped", "contiguous"])
def test_a_replay_reports_and_the_next_one_is_right_again(op):
    _, values, message = next(case for case in BAD_ROUTINGS if case[0] == op)
    with torch.device("cuda"):
        (call, guarded), bad = routed_call(op), torch.tensor(values)
        good = bad.clamp(0, 2).sort().values if op == "contiguous" else torch.full_like(bad, 256)
        routing = good.clone()
        expected = call(routing).clone()
        graph, _ = captured(lambda: call(routing))
        routing.copy_(bad), graph.replay()
        assert_next_call_raises(message)
        assert guarded.out.isnan().any()
        routing.copy_(good), graph.replay()
        assert same_bits(guarded.out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40, 300])
@pytest.mark.parametrize("block", [(128, 128), (1, None), (1, 32)])
def test_one_bad_end_among_many(rows, block):
    with torch.device("cuda"):
        a = operand(700 * rows, 1040, block=(1, block[1]))
        b, ends = operand(700, 272, 1040, block=block), rows * torch.arange(1, 701)
        ends[650] = 0
        assert dg_aot.grouped_gemm(a, b, ends).isnan().all()
        assert_next_call_raises(r"offsets\[650\] is 0")


def test_quantizing_by_bad_offsets(device):
    x, offsets = torch.randn(300, 64), torch.tensor([200, 100])
    with pytest.raises(dg_aot.RoutingError, match=r"offsets\[1\] is 100"):
        dg_aot.quantize_both(x, offsets=offsets)
        torch.cuda.synchronize()
        dg_aot.quantize(x)


def test_what_servers_pass_for_padding_is_no_fault(device):
    a, b = operand(512, 256), weight(3, 136, 256)
    m_indices = torch.tensor([2] * 5 + [-1] * 123 + [0] * 128 + [2] * 128 + [-1] * 128)
    expected = product(a, b)[m_indices, torch.arange(512)] * (m_indices >= 0)[:, None]
    for _ in range(2):
        assert_close(dg_aot.contiguous_gemm(a, b, m_indices), expected)
