"""`convert` leaves each layer that the model's code does more with than call, and no other."""

import contextlib
import copy
import functools
import operator
import time
import types
import warnings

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
    "state_dict": lambda self, x: x @ self.proj.state_dict()["weight"],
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

CALLS = {
    "call": lambda self, x: self.proj(x),
    "keyword": lambda self, x: self.proj(input=x),
    "forward": lambda self, x: self.proj.forward(x),
    "helper": lambda self, x: call(x, self.proj),
    "method": lambda self, x: self._chosen()(x),
    "loop": lambda self, x: sum(module(x) for module in (self.proj, self.other)),
    "checkpoint": lambda self, x: checkpoint(self.proj, x, use_reentrant=False),
    "device": lambda self, x: self.proj(x.to(self.proj.weight.device)),
    "shape": lambda self, x: self.proj(x).view(-1, self.proj.weight.shape[0]),
    "features": lambda self, x: self.proj(x).view(-1, self.proj.out_features),
    "bias": lambda self, x: self.proj(x) - self.proj.bias,
    "none": lambda self, x: x if self.proj is None else self.proj(x),
    "by_name": lambda self, x: getattr(self, self.name)(x),
}


@torch.no_grad()
def converted(model, run=None):
    """The report, once the model has given its former result with no warning."""
    x, run = torch.randn(3, WIDTH), run or model
    before, report = run(x), convert(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert error(run(x), before) < 0.1
    return report


@pytest.mark.parametrize("way", READS)
def test_a_layer_whose_weight_is_read_is_left(way):
    report = converted(holder(READS[way]))
    assert report.converted == ["other"] and " its " in report.skipped["proj"]


@pytest.mark.parametrize("way", CALLS)
def test_a_layer_that_is_only_called_is_converted(way):
    assert converted(holder(CALLS[way])).converted == ["proj", "other"]


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: x @ getattr(self, self.name).weight,
        lambda self, x: x @ self.get_parameter(f"{self.name}.weight"),
        lambda self, x: x @ dict(self.named_parameters())["proj.weight"],
        lambda self, x: x @ dict(self.named_children())["proj"].weight,
        lambda self, x: sum(multiply(x, child) for child in self.children()),
        lambda self, x: x @ vars(self)["_modules"]["proj"].weight,
        lambda self, x: x @ operator.attrgetter("proj.weight")(self),
        lambda self, x: sum(x @ m.weight for m in self.modules() if hasattr(m, "weight")),
    ],
)
def test_a_layer_that_is_looked_up_as_the_model_runs_is_left(body):
    assert "proj" in converted(holder(body)).skipped


def test_code_with_no_source_file():
    report = converted(holder(eval("lambda self, x: x @ self.proj.weight")))
    assert report.skipped == {"proj": "<lambda> reads its weight directly"}


class Grandparent(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(holder(CALLS["call"]) for _ in range(3))
        self.heads = nn.ModuleDict({"a": layer(), "b": layer()})
        self.tail = nn.Sequential(layer(), layer())

    def forward(self, x):
        for block in self.blocks:
            x = block(x.to(block.proj.weight.dtype))
        x = self.heads["a"](x) @ self.heads["b"].weight
        return self.tail(x) @ self.tail[-1].weight


def test_a_grandparent():
    left = {"blocks.0.proj", "blocks.1.proj", "blocks.2.proj", "heads.b", "tail.1"}
    assert converted(Grandparent()).skipped.keys() == left


class Borrower(nn.Module):
    def forward(self, x, lent):
        return x @ lent.weight


def test_a_sibling_that_is_handed_the_layer():
    model = holder(lambda self, x: self.borrower(x, self.proj))
    model.borrower = Borrower()
    assert converted(model).converted == ["other"]


@pytest.mark.parametrize(
    "wrap",
    [
        Multiplier,
        lambda module: functools.partial(multiply, module=module),
        lambda module: lambda x: x @ module.weight,
        lambda module: functools.partial(functional.linear, weight=module.weight),
    ],
)
def test_a_helper_that_was_given_the_layer_beforehand(wrap):
    model = holder(lambda self, x: self.helper(x))
    model.helper = wrap(model.proj)
    assert "other" in converted(model).converted


class Pipeline(Holder):
    def body(self, x):
        return self.proj(x)

    def embed(self, x):
        return x @ self.proj.weight


def test_a_method_other_than_forward():
    model = Pipeline()
    assert "Pipeline.embed" in converted(model, model.embed).skipped["proj"]


class Child(Pipeline):
    def embed(self, x):
        return super().embed(x)


def test_an_inherited_method():
    model = Child()
    assert converted(model, model.embed).converted == ["other"]


def test_a_parent_with_a_forward_set_on_the_instance():
    for forward in (
        lambda model: lambda x: model.other(x @ model.proj.weight),
        lambda model: types.MethodType(lambda self, x: self.other(x @ self.proj.weight), model),
    ):
        model = holder(CALLS["call"])
        model.forward = forward(model)
        assert converted(model).converted == ["other"]


def test_a_hook_on_the_parent():
    model = holder(CALLS["call"])
    model.register_forward_hook(lambda module, _, result: result @ module.proj.weight)
    assert converted(model).converted == ["other"]


def test_the_layers_of_torch():
    model = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True).eval()
    report = converted(model, lambda x: model(x[None]))
    assert report.skipped.keys() == {"self_attn.out_proj", "linear1", "linear2"}


def test_a_scripted_or_traced_part_keeps_running():
    traced = torch.fx.symbolic_trace(holder(READS["linear"]))
    assert converted(traced).converted == ["other"]


@pytest.mark.parametrize("way", ["linear", "call"])
def test_a_compiled_model(way):
    model = torch.compile(holder((READS | CALLS)[way]), backend="eager", fullgraph=True)
    assert ("_orig_mod.proj" in converted(model).skipped) == (way == "linear")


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
    model = nn.Sequential(layer(), layer())
    change(model[0])
    report = converted(model)
    assert report.converted == ["1"] and cause in report.skipped["0"]


def test_an_attribute_that_was_added_to_the_layer():
    model = holder(lambda self, x: self.proj(x) * getattr(self.proj, "gain", 1))
    model.proj.gain = 3
    assert "gain" in converted(model).skipped["proj"]


def test_code_outside_the_model_is_warned():
    model = nn.Sequential(layer())
    convert(model)
    with pytest.warns(UserWarning, match="weight_scale_inv"):
        model[0].weight.float()
    with pytest.raises(dg_aot.InputTypeError, match="skip"):
        model(torch.ones(WIDTH).to(model[0].weight.dtype))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        shape = model[0].weight.shape
        real = (lambda m: dg_aot.dequantize((m.weight, m.weight_scale_inv)))(model[0])
    assert real.shape == shape


class Mixture(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.experts = nn.ModuleList(Pipeline() for _ in range(count))

    def forward(self, x):
        return sum(self.experts[index](x) for index in range(len(self.experts)))


def test_time_grows_with_the_count_of_layers():
    def seconds(count):
        model, start = Mixture(count), time.process_time()
        assert len(convert(model).converted) == count
        return time.process_time() - start

    assert seconds(2000) < 30 * seconds(200)
