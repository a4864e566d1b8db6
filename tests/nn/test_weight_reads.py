"""Any code that reads a converted weight finds its real values."""

import contextlib
import copy
import ctypes
import functools
import operator
import types

import pytest
import torch
from support import error
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dg_aot
from dg_aot.nn import convert

WIDTH = 32


def layer():
    return nn.Linear(WIDTH, WIDTH)


class Holder(nn.Module):
    """The forward functions below are given this as `self`. All of them call `other` too."""

    def __init__(self):
        super().__init__()
        self.proj, self.other, self.name = layer(), layer(), "proj"
        self.proj.gain = 3

    def forward(self, x):
        return self.other(self.body(x))

    @property
    def _matrix(self):
        return self.proj.weight

    def _chosen(self):
        return self.proj

    def _each(self):
        yield self.proj

    @staticmethod
    def _multiply(x, module):
        return x @ module.weight.T

    @torch.no_grad()
    def _decorated(self, x):
        return x @ self.proj.weight.T

    def reset_parameters(self):
        nn.init.normal_(self.proj.weight)


def holder(body):
    return type("Custom", (Holder,), {"body": body})()


def multiply(x, module=None):
    return x @ module.weight.T


def multiply_all(x, *modules, **named):
    return sum(x @ module.weight.T for module in [*modules, *named.values()])


def call(x, module):
    return module(x)


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module):
        return x @ module.weight.T


class Multiplier:
    def __init__(self, module):
        self.module = module

    def __call__(self, x):
        return x @ self.module.weight.T


def by_alias(self, x):
    first = second = self.proj
    first(x)
    return x @ second.weight.T


def in_a_branch_not_taken(self, x):
    if x.shape[0] > 1000:
        return x @ self.proj.weight.T
    return self.proj(x)


def in_a_handler(self, x):
    try:
        raise KeyError
    except KeyError:
        return x @ self.proj.weight.T


def in_a_with_block(self, x):
    with contextlib.nullcontext(self.proj) as module:
        return x @ module.weight.T


def in_a_later_lap(self, x):
    module = None
    for _ in range(2):
        if module is not None:
            x = x @ module.weight.T
        module = self.proj
    return x


def in_a_closure(self, x):
    def inner(y):
        return y @ module.weight.T

    module = self.proj
    return inner(x)


def through_a_list(self, x):
    modules = []
    modules.append(self.proj)
    return x @ modules[0].weight.T


def through_a_dict(self, x):
    modules = {}
    modules["a"] = self.proj
    for _, module in modules.items():
        x = x @ module.weight.T
    return x


def by_unpacking(self, x):
    weight, bias = self.proj.weight, self.proj.bias
    return functional.linear(x, weight, bias)


def through_an_attribute(self, x):
    self.kept = types.SimpleNamespace()
    self.kept.module = self.proj
    return x @ self.kept.module.weight.T


def by_matching(self, x):
    match self.proj:
        case nn.Linear(weight=weight):
            return x @ weight.T
    return x


def after_a_local_import(self, x):
    from torch.nn.functional import linear

    return linear(x, self.proj.weight)


READS = {
    "linear": lambda self, x: functional.linear(x, self.proj.weight, self.proj.bias),
    "keyword": lambda self, x: functional.linear(x, weight=self.proj.weight),
    "dtype": lambda self, x: self.proj(x.to(self.proj.weight.dtype)),
    "type_as": lambda self, x: self.proj(x.type_as(self.proj.weight)),
    "to": lambda self, x: self.proj(x.to(self.proj.weight)),
    "new_ones": lambda self, x: self.proj(x + self.proj.weight.new_ones(WIDTH)),
    "data": lambda self, x: x @ self.proj.weight.data,
    "float": lambda self, x: x @ self.proj.weight.float(),
    "row": lambda self, x: x + self.proj.weight[0],
    "rows": lambda self, x: x + self.proj.weight[:3],
    "negated": lambda self, x: x @ -self.proj.weight,
    "cat": lambda self, x: x @ torch.cat([self.proj.weight, self.proj.weight], 1)[:, :WIDTH],
    "einsum": lambda self, x: torch.einsum("tk,nk->tn", x, self.proj.weight),
    "property": lambda self, x: x @ self._matrix,
    "method": lambda self, x: x @ self._chosen().weight,
    "generator": lambda self, x: x @ next(self._each()).weight,
    "staticmethod": lambda self, x: self._multiply(x, self.proj),
    "decorated": lambda self, x: self._decorated(x),
    "helper": lambda self, x: multiply(x, self.proj),
    "helper_keyword": lambda self, x: multiply(x, module=self.proj),
    "stars": lambda self, x: multiply_all(x, *[self.proj]),
    "double_stars": lambda self, x: multiply_all(x, **{"a": self.proj}),  # noqa: PIE804
    "partial": lambda self, x: functools.partial(multiply, module=self.proj)(x),
    "checkpoint": lambda self, x: checkpoint(multiply, x, self.proj, use_reentrant=False),
    "autograd": lambda self, x: Multiply.apply(x, self.proj),
    "object": lambda self, x: Multiplier(self.proj)(x),
    "comprehension": lambda self, x: sum([x @ m.weight for m in (self.proj,)]),
    "conditional": lambda self, x: x @ (self.proj if x.dim() else None).weight,
    "or": lambda self, x: x @ (self.proj or None).weight,
    "getattr": lambda self, x: x @ getattr(self.proj, "weight", None),
    "submodule": lambda self, x: x @ self.get_submodule("proj").weight,
    "get_parameter": lambda self, x: x @ self.get_parameter("proj.weight"),
    "_modules": lambda self, x: x @ self._modules["proj"].weight,
    "_parameters": lambda self, x: x @ self.proj._parameters["weight"],
    "parameters": lambda self, x: x @ next(self.proj.parameters()),
    "first_dtype": lambda self, x: self.proj(x.to(next(self.parameters()).dtype)),
    "state_dict": lambda self, x: x @ self.proj.state_dict(keep_vars=True)["weight"],
    "isinstance": lambda self, x: self.proj(x) if isinstance(self.proj, nn.Linear) else x,
    "unbound": lambda self, x: nn.Linear.forward(self.proj, x),
    "attrgetter": lambda self, x: x @ operator.attrgetter("weight")(self.proj),
    "deepcopy": lambda self, x: x @ copy.deepcopy(self.proj).weight,
}
READS |= {
    body.__name__: body
    for body in (
        *(by_alias, in_a_branch_not_taken, in_a_handler, in_a_with_block, in_a_later_lap),
        *(in_a_closure, through_a_list, through_a_dict, by_unpacking, through_an_attribute),
        *(by_matching, after_a_local_import),
    )
}

READS |= {
    "by_name": lambda self, x: x @ getattr(self, self.name).weight,
    "named_parameters": lambda self, x: x @ dict(self.named_parameters())["proj.weight"],
    "children": lambda self, x: sum(multiply(x, child) for child in self.children()),
    "chunk": lambda self, x: x @ torch.cat(self.proj.weight.chunk(2)[::-1]),
    "reshaped": lambda self, x: x @ self.proj.weight.T.reshape(-1).view(WIDTH, WIDTH),
    "bytes": lambda self, x: x @ self.proj.weight.view(torch.uint8).clone().view(x.dtype),
    "list": lambda self, x: x @ torch.tensor(self.proj.weight.tolist()),
    "numpy": lambda self, x: x @ torch.tensor(self.proj.weight.detach().cpu().numpy()),
    "item": lambda self, x: x * self.proj.weight[3, 4].item(),
    "embedding": lambda self, x: x + functional.embedding(torch.arange(3), self.proj.weight),
    "added": lambda self, x: self.proj(x) * self.proj.gain,
}


def converted(model, run=None):
    """The report, once the model has given its former result."""
    x, run = torch.randn(3, WIDTH), run or model
    with torch.no_grad():
        before, report = run(x), convert(model)
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            assert error(run(x).detach(), before) < 0.1
    return report


@pytest.mark.parametrize("way", READS)
def test_a_weight_may_be_read_in_any_way(device, way):
    assert converted(holder(READS[way])).converted == ["proj", "other"]


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_compiled_read(device, backend):
    torch.compiler.reset()
    model = holder(lambda self, x: x @ self.proj.weight.T + self.proj.weight[1])
    nn.init.constant_(model.proj.weight, 0.5)
    convert(model)
    read = torch.compile(lambda: model.proj.weight.mean(), fullgraph=True, backend=backend)
    x = torch.randn(3, WIDTH)
    assert float(read()) == pytest.approx(0.5)
    assert error(torch.compile(model, fullgraph=True, backend=backend)(x), model(x)) < 0.03
    assert model.half().float().proj.weight.dtype == torch.float32


def test_a_read_on_every_pass_is_named_once(caplog):
    model = nn.Sequential(*(holder(READS["linear"]) for _ in range(2)), holder(READS["dtype"]))
    convert(model)
    model(torch.ones(WIDTH))
    assert not caplog.records
    for _ in range(9):
        model(torch.ones(WIDTH))
    (record,) = caplog.records
    assert "0.proj.weight is read again and again" in record.message


@pytest.mark.parametrize("use", [int, ctypes.c_uint64, lambda at: at % 16, lambda at: 64 + at])
def test_a_foreign_kernel_gets_no_address(use):
    convert(model := nn.Sequential(layer(), layer()))
    first, second = model[0].weight, model[1].weight
    for tensor in first, first.T:
        with pytest.raises(dg_aot.UnsupportedError, match=r"0\.weight holds no floats"):
            use(tensor.data_ptr())
    assert first.data_ptr() in {first.data.data_ptr()} and first.data_ptr() != second.data_ptr()


def test_the_layers_of_torch():
    model = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True).eval()
    assert list(converted(model, lambda x: model(x[None])).skipped) == ["self_attn.out_proj"]


def doubled(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (doubled, "forward of its own"),
        (lambda m: m.register_forward_hook(lambda _, x, y: 2 * y), "hooks"),
        (lambda m: m.register_forward_pre_hook(lambda _, x: 2 * x[0]), "hooks"),
        (nn.utils.parametrizations.weight_norm, "parametri"),
    ],
)
def test_a_layer_that_was_changed_on_the_instance_is_left(change, cause):
    model, x = nn.Sequential(layer(), layer()), torch.randn(3, WIDTH)
    change(model[0])
    report = converted(model)
    assert report.converted == ["1"] and cause in report.skipped["0"]
    before = model(x).detach()
    assert convert(model, include="0").converted == ["0"] * (cause == "hooks")
    assert error(model(x).detach(), before) < 0.1
