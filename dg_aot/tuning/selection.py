"""Which config serves a signature, as far as that is known without timing. It needs no GPU."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import NamedTuple

from dg_aot.errors import MissError
from dg_aot.formats import DEFAULT
from dg_aot.kernel.loading import embedded_specs
from dg_aot.matmul.problem import Problem, Signature
from dg_aot.matmul.row_layouts import ROW_LAYOUTS, Fusion
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.cost import estimate_us, rank
from dg_aot.matmul.sm90.space import generic_configs
from dg_aot.matmul.spec import tuned_kernels
from dg_aot.tables.embedded import embedded_pick, is_covered
from dg_aot.tuning.results import Request

_CLEAR_LEAD = 1.03


class Choice(NamedTuple):
    """The configs of a bucket's steps. They are chosen at once, so that one call warms the whole
    bucket."""

    configs: dict[Signature, Config]
    origin: str
    """`embedded`, `generic`, `cached` or `tuned`."""
    timed: bool


def embedded_choice(request: Request) -> Choice | None:
    """The choice that the wheel's tables make, or None for a signature outside them."""
    if not is_covered(request.signature):
        return None
    configs, timed = {}, True
    for step in request.steps():
        pick = embedded_pick(step.signature, step.gpu)
        if pick and not (step.whole_k and pick.config.split_k > 1):
            configs[step.signature], timed = pick.config, timed and pick.tuned_on is not None
        else:
            configs[step.signature], timed = _estimated(step), False
    return Choice(configs, "embedded", timed)


def _estimated(step: Request) -> Config:
    """The cost model's pick. What was timed for the plain operation stands, unless fusing is
    clearly faster."""
    signature, gpu, best = step.signature, step.gpu, embedded_ranking(step)[0]
    plain = embedded_pick(signature._replace(op=ROW_LAYOUTS[signature.op].plain_op), gpu)
    if plain is None or plain.config not in embedded_ranking(step):
        return best
    problem = signature.typical_problem()
    lead = estimate_us(plain.config, problem, gpu) / estimate_us(best, problem, gpu)
    return best if best.is_gated and lead > _CLEAR_LEAD else plain.config


def generic_choice(request: Request) -> Choice:
    configs = {step.signature: embedded_ranking(step)[0] for step in request.steps()}
    return Choice(configs, "generic", False)


@cache
def embedded_configs(arch: str) -> tuple[Config, ...]:
    """The GEMM configs in the bundle. The generic ones count even in a checkout that has not built
    them."""
    specs = embedded_specs(tuned_kernels(*Fusion).spec_named, arch)
    return tuple(sorted({*generic_configs(), *(Config.parse(spec.name) for spec in specs)}))


@lru_cache(4096)
def embedded_ranking(request: Request) -> list[Config]:
    """The embedded configs as the cost model ranks them. Any of them can run any shape."""
    problem, gpu = request.signature.typical_problem(), request.gpu
    return list(rank(embedded_configs(gpu.arch), problem, gpu, whole_k=request.whole_k))


@lru_cache(4096)
def for_groups(config: Config, request: Request, groups: int) -> Config:
    """Returns `config`, or an embedded one that is clearly faster with this number of groups.

    `config` was picked for a typical number, and another number may fill its last wave badly.
    """
    gpu, (op, n, k, rows, recipe), whole_k = request
    typical = request.signature.typical_problem()
    actual = Problem.of_groups(op, groups, rows, n, k, recipe)
    if groups == typical.groups:
        return config
    rival = next(iter(rank((config, *embedded_configs(gpu.arch)), actual, gpu, whole_k=whole_k)))
    lead, known_lead = (
        estimate_us(config, problem, gpu) / estimate_us(rival, problem, gpu)
        for problem in (actual, typical)
    )
    # Timing has overruled whatever lead the model gives the rival on the typical problem.
    return rival if lead > _CLEAR_LEAD * max(known_lead, 1) else config


def miss_error(signature: Signature) -> MissError:
    op, n, k, m_bucket, recipe = signature
    named = "" if recipe == DEFAULT else f'recipe = "{recipe}", '
    return MissError(
        f"{signature} is not among the embedded shapes, and DG_AOT_ON_MISS is 'error'. Add a "
        f'[[shape]] with op = "{op}", {named}n = {n}, k = {k} and m = [{m_bucket}] to your table '
        "and rebuild the wheel, or set DG_AOT_ON_MISS to 'tune' or 'generic'"
    )
