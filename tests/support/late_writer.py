"""Runs an operation behind a kernel that lets it start early, and then writes its inputs."""

import torch

import dg_aot
from dg_aot.cuda import launch
from support import PROJECT, captured, same_bits


def behind_late_writer(monkeypatch, versions, call, turns):
    """A graph of `turns` calls, which take the two versions of the inputs in turn, and its results.

    Each input but the last has a multiple of 16 bytes.
    """
    # Outside a graph, our kernels start early behind any other.
    monkeypatch.setattr(launch, "is_captured_behind_others", lambda stream: False)
    sources = [torch.cat([t.flatten().view(torch.uint8) for t in each]) for each in versions]
    size = len(sources[0])
    sources = [torch.cat([each, each.new_zeros(-size % 16)]) for each in sources]
    live = torch.zeros_like(sources[0])
    pieces = live[:size].split([tensor.nbytes for tensor in versions[0]])
    views = [p.view(t.dtype).view(t.shape) for p, t in zip(pieces, versions[0], strict=True)]
    writer = dg_aot.KernelBuilder(PROJECT / "tests/support/late_writer.cu", "copy_late").build()

    def step(turn):
        writer.launch([live, sources[turn % 2], len(live) // 16], 16, 256)
        return call(*views)

    graph, results = captured(lambda: [step(turn) for turn in range(turns)])
    graph.step = step  # the graph needs its kernel and its memory for as long as it lives
    return graph, results


def assert_waits(monkeypatch, inputs, call):
    """`inputs()` makes random tensors."""
    versions = inputs(), inputs()
    expected = torch.stack([call(*tensors) for tensors in versions] * 10)
    graph, results = behind_late_writer(monkeypatch, versions, call, 20)
    for _ in range(40):
        graph.replay()
        assert same_bits(torch.stack(results), expected)
