"""What every operation promises. It holds for each sample in the trial.py of each in the catalogue.

On the CPU a sample runs the reference itself, which the operation's own tests compare with FP64.
"""

import math

import pytest
import torch
from support import assert_passes_opcheck, captured, same_bits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import dg_aot
from dg_aot.catalog import OPERATIONS

CPU, GPU = torch.device("cpu"), torch.device("cuda")
FEW, SOME, MANY = 3, 19, 150
SAMPLES = {f"{op.name}: {each.name}": each for op in OPERATIONS for each in op.trials.SAMPLES}
WITH_OUT = {name: sample for name, sample in SAMPLES.items() if sample.takes_out}

each_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
each_with_out = pytest.mark.parametrize("sample", WITH_OUT.values(), ids=WITH_OUT)
on_both = pytest.mark.parametrize("where", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def all_same_bits(these, those):
    return all(same_bits(*pair) for pair in zip(tensors_in(these), tensors_in(those), strict=True))


def blank_like(result):
    return result.new_empty_strided(result.shape, result.stride()).fill_(math.nan)


def test_each_operation_has_samples_of_distinct_names():
    counts = [len(operation.trials.SAMPLES) for operation in OPERATIONS]
    assert all(counts) and sum(counts) == len(SAMPLES)


@each_sample
@on_both
def test_a_call_gives_numbers_repeats_its_bits_and_keeps_its_inputs(sample, where):
    for tokens in FEW, SOME:
        arguments = sample.arguments(where, tokens)
        results = tensors_in(sample.call(*arguments))
        assert results and all(result.any() and not result.isnan().any() for result in results)
        assert all_same_bits(sample.call(*arguments), results)
        assert all_same_bits(arguments, sample.arguments(where, tokens))


@pytest.mark.gpu
@each_sample
def test_the_gpu_agrees_with_the_reference(sample):
    for tokens in FEW, SOME, MANY:
        assert sample.error_on(GPU, tokens) <= sample.tolerance, tokens


@each_sample
@on_both
def test_no_tokens_are_no_error(sample, where):
    results = [result.cpu() for result in sample.results(where, 0)]
    assert all(torch.equal(*pair) for pair in zip(results, sample.results(CPU, 0), strict=True))
    for result, full in zip(results, sample.results(CPU, SOME), strict=True):
        assert (result.dtype, result.dim()) == (full.dtype, full.dim())
        assert result.numel() < full.numel() or not result.any()  # a sum over no tokens is zero


@pytest.mark.gpu
@each_sample
@pytest.mark.parametrize("tokens", [1, MANY])
def test_a_graph_reads_its_inputs_at_each_replay(sample, tokens):
    arguments = sample.arguments(GPU, tokens)
    expected, inputs = sample.call(*arguments), tensors_in(arguments)
    values = [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.zero_()
    graph, results = captured(lambda: sample.call(*arguments))
    for tensor, value in zip(inputs, values, strict=True):
        tensor.copy_(value)
    for _ in range(2):
        graph.replay()
        assert all_same_bits(results, expected)
        for result in tensors_in(results):
            result.fill_(math.nan)


@each_with_out
@on_both
def test_out_gets_the_bits_of_a_new_result(sample, where):
    arguments = sample.arguments(where, SOME)
    expected = sample.call(*arguments)
    out = blank_like(expected)
    assert sample.call(*arguments, out=out) is out and same_bits(out, expected)


@each_with_out
@on_both
def test_out_may_overlap_no_input(sample, where):
    arguments = sample.arguments(where, SOME)
    # A good call of the same form comes first, since the later ones skip most checks.
    out = sample.call(*arguments, out=blank_like(sample.call(*arguments)))
    for victim in tensors_in(arguments):
        size_bytes = sum(tensor.untyped_storage().nbytes() for tensor in (out, victim)) + 256
        shared = out.new_zeros(size_bytes // 8 * 8, dtype=torch.uint8)
        inside = shared[128:].view(victim.dtype).as_strided(victim.shape, victim.stride())
        around = shared.view(out.dtype).as_strided(out.shape, out.stride())
        swaps = {id(victim): inside.copy_(victim)}
        moved = tree_map(lambda leaf, swaps=swaps: swaps.get(id(leaf), leaf), arguments)
        with pytest.raises(dg_aot.InputValueError, match="out overlaps"):
            sample.call(*moved, out=around)
        assert same_bits(inside, victim)


class OperatorCalls(TorchDispatchMode):
    """Keeps one call of our operators for each choice of their options."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "dg_aot":
            choice = [isinstance(each, torch.Tensor) or each for each in arguments]
            self.calls.setdefault((operator, repr(choice)), (operator, arguments, options))
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
@on_both
def test_its_operators_pass_opcheck(operation, where):
    watcher = OperatorCalls()
    for sample in operation.trials.SAMPLES:
        arguments = sample.arguments(where, SOME)
        expected = sample.call(*arguments)
        with watcher:
            assert all_same_bits(sample.call(*arguments), expected), sample.name
            if sample.takes_out:
                sample.call(*arguments, out=expected)
    assert watcher.calls
    for call in watcher.calls.values():
        assert_passes_opcheck(*call)
