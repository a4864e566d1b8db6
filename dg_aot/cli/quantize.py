"""`dg-aot quantize`: from a float checkpoint's folder to an FP8 one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dg_aot.cli.meta_model import build
from dg_aot.cli.output import AsJson, print_json, printable
from dg_aot.errors import Error, InputValueError, UnsupportedError
from dg_aot.formats import NARROW_BLOCK, PER_ROW, PER_TENSOR, WEIGHT_BLOCK, Block
from dg_aot.tables.models.quantization import MODELOPT_FILE
from dg_aot.tables.reader import Section, read_json

if TYPE_CHECKING:
    import torch

    from dg_aot.checkpoints.matrices import Quantizer
    from dg_aot.checkpoints.shards import Source
    from dg_aot.nn.plan import Report

_BLOCKS = {
    "128x128": WEIGHT_BLOCK,
    "row": PER_ROW,
    "tensor": PER_TENSOR,
    "32x32": (NARROW_BLOCK, NARROW_BLOCK),
    "1x32": (1, NARROW_BLOCK),
}
_BLOCK_HELP = f"{', '.join(_BLOCKS)}. By default 128x128 if it suits the model, and else row."


def quantize(
    source: Annotated[Path, typer.Argument(help="A folder with config.json and safetensors.")],
    target: Annotated[Path, typer.Argument(help="The new folder.")],
    block: Annotated[str | None, typer.Option(help=_BLOCK_HELP)] = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="Layers to leave in float. It may be repeated.")
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option(help="Layers to take that are left by default.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write an FP8 checkpoint, tensor by tensor. The same command resumes a run that stopped."""
    if block is not None and block not in _BLOCKS:
        raise InputValueError(f"--block is {block!r}, but must be one of {', '.join(_BLOCKS)}")
    if not (source / "config.json").is_file():
        raise InputValueError(
            f"{source} is no folder with a config.json; for a model on the hub, name the folder "
            "that `hf download` prints"
        )
    config = read_json(source / "config.json")
    text = config.values.get("text_config")
    settings = config.values.get("quantization_config")
    settings = settings or (isinstance(text, dict) and text.get("quantization_config"))
    if settings or (source / MODELOPT_FILE).exists():
        raise InputValueError(
            f"{source} is quantised already, and would be rounded twice; name the float one. If "
            f"its weights are floats, remove its quantization_config and any {MODELOPT_FILE}"
        )
    model = _built(source, config)

    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from dg_aot.checkpoints.job import WEIGHTS_KEY, Job, check_target
    from dg_aot.checkpoints.shards import Source

    check_target(source, target)
    named = config.values.get(WEIGHTS_KEY)
    tensors = Source(source, [source / str(named)] if named else None)
    quantizer, report = _chosen(model, tensors, _BLOCKS.get(block or ""), skip, include)
    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        total = sum(entry.size_bytes for entry in tensors.entries.values())
        task = progress.add_task("quantising", total=total)
        job = Job(quantizer, target.resolve())
        errors = job.run(lambda size_bytes: progress.advance(task, size_bytes))
    worst = max(errors, key=errors.__getitem__)
    block = next(name for name, each in _BLOCKS.items() if each == quantizer.block)
    if as_json:
        layers = {"converted": report.converted, "skipped": report.skipped, "share": report.share}
        print_json({"block": block, **layers, "worst": worst, "worst_error": errors[worst]})
    else:
        print(*map(printable, str(report).splitlines()), sep="\n")
        print(f"scales: {block}; the worst relative error is {errors[worst]:.2%}, in {worst}")


def _built(source: Path, config: Section) -> Any:
    """The model with no weights. Its type tells how its files name them, even as an alias."""
    kind = config.values.get("model_type")
    try:
        model = build(config)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{source} has the model_type {kind!r}, and {error}; try a newer transformers, or load "
            "a model that brings its own code with dg_aot.nn.from_pretrained(..., "
            "trust_remote_code=True), and save it"
        ) from None
    from transformers import CONFIG_MAPPING

    if kind in CONFIG_MAPPING:
        model.config.model_type = kind
    return model


def _chosen(
    model: Any, source: Source, block: Block | None, skip: Any, include: Any
) -> tuple[Quantizer, Report]:
    """Of the layers that `convert` takes, those that a checkpoint can hold."""
    from dg_aot.checkpoints.checkpoint import Checkpoint
    from dg_aot.checkpoints.matrices import Quantizer
    from dg_aot.checkpoints.settings import Patterns
    from dg_aot.nn.hf import sources
    from dg_aot.nn.hf.recovery import Recovery
    from dg_aot.nn.plan import Report, default_block, plan

    checkpoint = Checkpoint(model, source, model)
    report = plan(found := Recovery(model, Checkpoint(model)), skip, include)
    layers = {name: model.get_submodule(name) for name in report.converted}
    keys = [f"{name}.{own}" for name, each in layers.items() for own in sources.weight_names(each)]
    block = block or default_block(found, layers)
    unfit = sources.unfit_for_fp8_layers(model, layers)
    quantizer = Quantizer(checkpoint, keys, unfit, Patterns(skip), block, _device())
    left, forms = report.skipped | quantizer.choice.left, quantizer.choice.forms
    share = sum(model.get_parameter(key).numel() for key in forms) / model.num_parameters()
    report = Report([name for name in layers if name not in left], left, share)
    if not forms:
        raise UnsupportedError(f"no layer can be stored as FP8 in these blocks: {report}")
    return quantizer, report


def _device() -> torch.device:
    """The current GPU, if our kernels run on it."""
    import torch

    from dg_aot.cuda.driver import current_device
    from dg_aot.kernel.loading import require_support

    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        require_support(current_device())
    except Error as error:
        typer.echo(f"dg-aot: the CPU quantises, since {error}", err=True)
        return torch.device("cpu")
    return torch.device("cuda")
