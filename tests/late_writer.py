"""Runs an operation behind a kernel that lets it start early, and then writes its inputs."""

import torch
from support import PROJECT, same_bits
from test_gpu_runtime import captured

import dg_aot
from dg_aot.cuda import launch


def assert_waits(monkeypatch, inputs, call):
    """`inputs()` makes random tensors, each of a multiple of 16 bytes."""
    monkeypatch.setattr(launch, "_is_captured_behind_others", lambda stream: False)
    versions = inputs(), inputs()
    expected = torch.stack([call(*tensors) for tensors in versions] * 10)
    sources = [torch.cat([t.flatten().view(torch.uint8) for t in each]) for each in versions]
    live = torch.zeros_like(sources[0])
    pieces = live.split([tensor.nbytes for tensor in versions[0]])
    views = [p.view(t.dtype).view(t.shape) for p, t in zip(pieces, versions[0], strict=True)]
    writer = dg_aot.KernelBuilder(PROJECT / "tests/late_writer.cu", "copy_late").build()

    def step(turn):
        writer.launch([live, sources[turn % 2], len(live) // 16], 16, 256)
        return call(*views)

    graph, results = captured(lambda: [step(turn) for turn in range(20)])
    for _ in range(40):
        graph.replay()
        assert same_bits(torch.stack(results), expected)
