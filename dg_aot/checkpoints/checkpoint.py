"""The files that a model comes from, which know what transformers forgets as it loads.

It drops the scales of a form that it does not know, the `quantization_config` of a checkpoint that
it dequantises, and every tensor that the model's class has no place for.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dg_aot.checkpoints import settings
from dg_aot.checkpoints.layout import blank_of, layer_of, model_class, places, turn_of
from dg_aot.checkpoints.shards import INDEX, SINGLE, Source
from dg_aot.checkpoints.spelling import VALUES, Form, is_float, quantized_in, read_weight
from dg_aot.checkpoints.stored import Stored, Turn
from dg_aot.errors import Error, InputValueError, UnsupportedError
from dg_aot.formats import PER_ROW, scale_shape
from dg_aot.ops.quantize.op import quantize
from dg_aot.tables.models.quantization import MODELOPT_FILE, blocks_in
from dg_aot.tables.reader import read_json

_LISTING = re.compile(r"model(\.[^.]+)?(?<!\d{5})\.safetensors|model\.safetensors\.index.*\.json")
_UNKNOWN = "dg_aot does not know that format"
_SAMPLE = 1 << 14


class Origin(NamedTuple):
    """What saving needs of a model's checkpoint, whose files may be gone by then."""

    settings: dict[str, Any] = {}  # noqa: RUF012
    is_inner: bool = False
    """Whether `text_config` holds the settings."""
    modelopt_file: dict[str, Any] | None = None
    forms: Mapping[str, Form] = {}
    strangers: dict[str, Tensor] = {}  # noqa: RUF012
    """The tensors that the model has no place for, such as a draft layer's."""
    parts: Mapping[str, list[str]] = {}
    """Each of the model's keys' names in the files."""


class Checkpoint:
    """Keys are those of the float model's state dict. Without a `source` it has no tensors."""

    def __init__(self, model: Any, source: Source | None = None, blank: Any = None) -> None:
        vars(self).update({} if blank is None else {"blank": blank})
        self.model, self.source = model, source
        self._config, self._modelopt = self._json("config.json"), self._json(MODELOPT_FILE)
        inner = (self._config.get("text_config") or {}).get("quantization_config") or {}
        self._own_settings = {**inner, **(self._config.get("quantization_config") or {})}
        self.settings: dict[str, Any] = {
            **self._modelopt.get("quantization", {}),
            **self._own_settings,
            **{key: x for key, x in settings.settings_of(model).items() if x is not None},
        }
        self.blanks = {name: x.blank() for name, x in source.entries.items()} if source else {}
        self._quantized = quantized_in(self.blanks)
        used = {name for own in self._quantized.values() for name in own.values()}
        tensors = {name: each for name, each in self.blanks.items() if name not in used}
        for name, own in self._quantized.items():
            tensors[name] = self.blanks[next(own[each] for each in VALUES if each in own)]
        self.parts, self.strangers = places(self.blank, tensors) if source else ({}, [])
        self.is_quantized = bool(self._quantized)
        self._forms: dict[str, Form] = {}

    @classmethod
    def of(cls, model: Any) -> Checkpoint:
        """The one that a model was loaded from. Nothing is downloaded."""
        found: list[Checkpoint] = []
        for source in _sources(model.config):
            found.append(cls(model, source, found[0].blank if found else None))
        usual = [each for each in found[:1] if each._is_usual()]
        if usual == found:
            return usual[0] if usual else cls(model)
        # The model does not remember its `subfolder` or its `variant`.
        loaded = sorted(filter(cls._is_loaded, found), key=lambda each: not each.is_quantized)
        return (*loaded, *usual, cls(model))[0]

    @cached_property
    def blank(self) -> Any:
        """The float model with no weights, or the model itself if its config does not build it."""
        with suppress(Error):
            return blank_of(self.model)
        return self.model

    @property
    def format_name(self) -> str:
        return settings.format_name(self.settings)

    def holds_quantized(self, key: str) -> bool:
        return any(name in self._quantized for name in self.parts.get(key, ()))

    def holds_floats(self, key: str) -> bool:
        names = self.parts.get(key)
        return bool(names) and not self.holds_quantized(key) and is_float(self.blanks[names[0]])  # type: ignore[index]

    def was_cast(self, key: str) -> bool:
        """Under settings for FP8, transformers casts a float weight that they do not list."""
        return bool(self._own_settings) and self.holds_floats(key)

    def is_raw(self, key: str, floats: Tensor) -> bool:
        """Whether a float weight is the stored values, cast without their scales."""
        name = self.parts[key][0]
        if not self.source or floats.is_meta or not is_float(floats) or name not in self.blanks:
            return False
        stored = self.source.read(name).flatten()[:_SAMPLE].to(floats)
        return bool(stored.any()) and torch.equal(floats.flatten()[: len(stored)], stored)

    def quantized_bytes(self, key: str) -> int:
        """About what a weight will take in a layer."""
        if not self.holds_quantized(key):
            return self._shape(key).numel()
        names = (x for name in self.parts[key] for x in self._quantized[name].values())
        return sum(self.blanks[name].nbytes for name in names)

    def check_all(self) -> None:
        """Raises unless dg_aot can read each quantised weight that the model needs."""
        known = {*self.strangers, *(name for names in self.parts.values() for name in names)}
        try:
            if not settings.is_known(self.settings):
                raise InputValueError(_UNKNOWN)
            for name in sorted(self._quantized.keys() - known):
                raise InputValueError(f"transformers splits or reorders the quantised {name}")
            for key in filter(self.holds_quantized, self.parts):
                self.form(key)
        except InputValueError as error:
            raise UnsupportedError(
                f"the checkpoint ({self.format_name}) cannot be loaded: {error}. dg_aot takes "
                "floats, FP8, MXFP8, MXFP4, NVFP4 and symmetric INT4 from compressed-tensors"
            ) from None

    def form(self, key: str) -> Form:
        """That of a quantised weight. Raises for a format that dg_aot lacks."""
        if key not in self._forms:
            if not settings.is_known(self.settings):
                raise InputValueError(_UNKNOWN)
            self._forms[key] = self._read(key, "meta")[1]
        return self._forms[key]

    def weight(self, key: str, device: Any) -> Stored | Tensor:
        """A quantised weight, or floats in the model's layout."""
        if self.holds_quantized(key):
            return self._read(key, device)[0]
        assert self.source
        tensors, shape = self.source.read_all(names := self.parts[key]), self._shape(key)
        floats = torch.cat([tensors.pop(name).to(device) for name in names])
        floats = floats.unflatten(0, (shape[0], -1)) if floats.dim() < len(shape) else floats
        floats = floats.mT if floats.dim() == 3 and floats.shape != shape else floats
        if floats.shape != shape:
            raise InputValueError(
                f"{names[0]} does not give the {list(shape)} that config.json describes for {key}"
            )
        return self.requantized(key, floats) or floats

    def compared(self, key: str, held: Tensor) -> tuple[Stored, bool] | None:
        """The quantised weight, and whether `held` has its true values. None if it changed."""
        stored = self._read(key, held.device)[0]
        if is_float(held):
            floats = self._turn(key).straight(held.detach())
            verdict = stored.was_loaded_rightly(floats) if floats.shape == stored.shape else None
            return None if verdict is None else (stored, verdict)
        own, theirs = (each.detach().flatten().view(torch.uint8) for each in (held, stored.data))
        return (stored, True) if torch.equal(own, theirs) else None

    def requantized(self, key: str, floats: Tensor) -> Stored | None:
        """An FP8 weight that was saved in float, with the scales that it had."""
        text = self.settings.get(settings.WIDENED_SCALES, {}).get(key)
        if not text or floats.is_meta or not (block := settings.named_block(self.settings)):
            return None
        floats = self._turn(key).straight(floats.detach()).contiguous()
        try:
            scale = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.float32)
            scale = scale.view(*floats.shape[:-2], -1, scale_shape(floats.shape, block)[-1])
            by = block if block[1] or scale.shape[-2] == 1 else PER_ROW
            stored = Stored(*quantize(floats, by, scale=scale.to(floats.device)), block)
        except (ValueError, RuntimeError):  # the weight has been resized since
            return None
        return stored if stored.was_loaded_rightly(floats) else None

    def origin(self) -> Origin:
        """Names and strangers belong only to the very model that config.json describes."""
        names = [x for n in self.strangers for x in self._quantized.get(n, {n: n}).values()]
        text, own = self._config.get("text_config") or self._config, self.model.config
        depth = getattr(own.get_text_config(), "num_hidden_layers", None)
        is_same = bool(self.parts) and type(self.model) is model_class(self._config)
        is_same &= text.get("num_hidden_layers", depth) == depth
        is_same &= 2 * len(self.parts) > len(self.blank.state_dict())  # else keys were remapped
        strangers = self.source.read_all(names) if self.source and is_same else {}
        is_inner = bool(self._own_settings) and not self._config.get("quantization_config")
        for key in filter(self.holds_quantized, self.parts):
            with suppress(InputValueError):
                self.form(key)
        settled = self._own_settings, is_inner, self._modelopt or None
        return Origin(*settled, self._forms, strangers, self.parts if is_same else {})

    def _read(self, key: str, device: Any) -> tuple[Stored, Form]:
        assert self.source
        names, shape, turn = self.parts[key], self._shape(key), self._turn(key)
        if floats := [name for name in names if name not in self._quantized]:
            raise InputValueError(f"{floats[0]} is in float, but the rest of {key} is quantised")
        tensors = self.source.read_all(x for name in names for x in self._quantized[name].values())
        for name, tensor in tensors.items():
            tensors[name] = tensor.to(device, copy=True) if tensor.dim() > 1 else tensor
        parts = {n: {t: tensors[x] for t, x in self._quantized[n].items()} for n in names}
        straight = turn.straight(torch.empty(shape, device="meta")).shape
        if self.blanks.get(names[0], tensors[min(tensors)]).shape[1:] == shape[:0:-1] != shape[1:]:
            turn = turn._replace(is_transposed=not turn.is_transposed)  # as Qwen3-VL's experts
        stored, form = read_weight(parts, straight, blocks_in(self.settings), turn)
        stored = stored.map(lambda each: each.to(device))
        declared = stored._replace(activations=settings.four_bit_activations(self.settings))
        return declared if declared.codec else stored, form

    def _shape(self, key: str) -> torch.Size:
        return self.blank.get_parameter(key).shape  # type: ignore[no-any-return]

    def _turn(self, key: str) -> Turn:
        return turn_of(self.blank.get_submodule(layer_of(key)), key.rpartition(".")[2])

    def _is_usual(self) -> bool:
        """Whether transformers finds it with no `subfolder` and no `variant`."""
        assert self.source
        folder, names = self.source.folder, {path.name for path in self.source.files}
        is_top = folder == Path(self.model.config.name_or_path) or folder.parent.name == "snapshots"
        return is_top and bool(names & {SINGLE, INDEX})

    def _is_loaded(self) -> bool:
        """Whether one telling weight of the model is this checkpoint's."""
        own = {
            name.replace(".base_layer", "").removesuffix("_packed"): each
            for name, each in self.model.named_parameters()
            if each.dim() > 1 and type(each) is torch.nn.Parameter and not each.is_meta
        }
        keys = [key for key in own if self.parts.get(key)]
        with suppress(InputValueError):
            for key in filter(self.holds_quantized, keys):
                return self.compared(key, own[key]) is not None
            for key in keys[len(keys) // 2 :]:
                floats: Any = self.weight(key, own[key].device)
                return torch.equal(floats.to(own[key].dtype).float(), own[key].float())
        return False

    def _json(self, name: str) -> dict[str, Any]:
        path = self.source and self.source.folder / name
        return read_json(path).values if path and path.is_file() else {}


def _sources(config: Any) -> Iterator[Source]:
    """The whole checkpoints in a model's folder, and in those below it."""
    from huggingface_hub import snapshot_download

    if not config.name_or_path:
        return
    try:
        if not (root := Path(config.name_or_path)).is_dir():
            revision = getattr(config, "_commit_hash", None)
            options: Any = {"revision": revision, "local_files_only": True, "allow_patterns": []}
            root = Path(snapshot_download(config.name_or_path, **options))
        paths = [path for depth in range(3) for path in root.glob("*/" * depth + "model.*")]
    except (OSError, ValueError):  # it is no folder that can be read, and no name on a hub
        return
    for path in sorted(paths, key=lambda path: (len(path.parts), len(path.name), path)):
        if _LISTING.fullmatch(path.name) and (path.parent / "config.json").is_file():
            with suppress(Error, OSError):
                yield Source(path.parent, [path])
