"""Writes the target's files into a folder beside it, which takes its name when it is whole."""

from __future__ import annotations

import errno
import json
import re
import shutil
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from dg_aot.checkpoints.matrices import Quantizer
from dg_aot.checkpoints.shards import INDEX, write_shard
from dg_aot.errors import InputValueError

WEIGHTS_KEY = "transformers_weights"
"""With it, config.json names the file or the index that holds the weights."""

# The float weights in other forms. Below the top, such a file is another model's.
_OTHER_FORMS = (
    *("pytorch_model*", "tf_model*", "flax_model*", "consolidated*", "*.gguf", "original", "onnx"),
    *("metal", "checkpoint-[0-9]*", "optimizer.pt", "model.safetensors.index*.json"),
)
_VARIANT = re.compile(r"model(\.\w+)?(-\d+-of-\d+)?(\.\w+)?\.safetensors")
_RECORDS = (".git", ".cache")
_MARK = "made-by-dg_aot"
"""Only a folder with this file is ours to clear. The lock's own file does not last."""


def check_target(source: Path, target: Path) -> None:
    source, place = source.resolve(), target.resolve()
    if source in (place, *place.parents):
        raise InputValueError(f"{target} lies in the source, which is never changed; name another")
    if target.exists():
        raise InputValueError(f"{target} exists, and is never overwritten; name a new folder")
    work = _work_of(place)
    names = {path.name for path in work.iterdir()} if work.exists() else set()
    if work in (source, *source.parents) or (names and _MARK not in names):
        raise InputValueError(f"the run needs {work}, which holds other files; name another target")


def _work_of(target: Path) -> Path:
    return target.with_name(f"{target.name}.partial")


class Job:
    """Finished shards wait under names that no loader looks for, so a later run can keep them."""

    def __init__(self, quantizer: Quantizer, target: Path) -> None:
        self._quantizer, self._source, self._target = quantizer, quantizer.source, target
        self._work = _work_of(target)
        self._whole = self._work / "whole"
        self._entries = {
            path: {name: x for tensor in own for name, x in quantizer.entries_of(tensor).items()}
            for path, own in self._source.shards.items()
        }

    def run(self, advance: Callable[[int], None]) -> dict[str, float]:
        """Returns each matrix's relative error. `advance` hears of the source's bytes."""
        try:
            self._work.mkdir(parents=True, exist_ok=True)
            (self._work / _MARK).touch()
            with FileLock(self._work / "lock", timeout=0):
                self._copy_others()
                errors: dict[str, float] = {}
                for number, path in enumerate(self._source.shards):
                    errors |= self._shard(number, path, advance)
                check_target(self._source.folder, self._target)
                self._assemble()
        except Timeout:
            raise InputValueError(f"another run is writing {self._target}; wait for it") from None
        except OSError as error:
            full = f"the disk that holds {self._work} is full"
            causes = {errno.ENOSPC: full, errno.EDQUOT: f"{full}, or your quota on it"}
            causes[errno.EFBIG] = f"a shard is larger than a file in {self._work} may be"
            if error.errno not in causes:
                raise
            raise InputValueError(
                f"{causes[error.errno]}; make room, and the same command goes on from there"
            ) from None
        shutil.rmtree(self._work, ignore_errors=True)
        return errors

    def _shard(self, number: int, path: Path, advance: Callable[[int], None]) -> dict[str, float]:
        own, record = self._source.shards[path], self._work / f"{number}.done"
        written, stamp = self._work / f"{number}.shard", self._stamp(path)
        if record.exists() and written.exists():
            done = json.loads(record.read_bytes())
            if done["stamp"] == stamp:
                advance(sum(entry.size_bytes for entry in own.values()))
                return dict(done["errors"])
        record.unlink(missing_ok=True)
        errors: dict[str, float] = {}

        def pieces() -> Iterator[tuple[str, Tensor]]:
            for name, entry in own.items():
                yield from self._quantizer.pieces_of(name, errors.__setitem__)
                advance(entry.size_bytes)

        write_shard(written, self._entries[path], pieces(), self._source.metadata[path])
        draft = self._work / "draft"
        _write_json(draft, {"stamp": stamp, "errors": errors})
        draft.replace(record)
        return errors

    def _stamp(self, path: Path) -> str:
        """All that a written shard depends on."""
        needed = (x for name in self._source.shards[path] for x in self._quantizer.needs(name))
        paths = sorted(
            each.resolve() for each in {path, *map(self._source.paths.__getitem__, needed)}
        )
        files = [(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in paths]
        return json.dumps([files, self._quantizer.block, self._entries[path]])

    def _copy_others(self) -> None:
        """It comes first, so that a file that cannot be read stops the run at once."""
        folder = self._source.folder

        def is_left(path: Path) -> bool:
            if path.name in _RECORDS or path in self._source.files:
                return True
            is_own = any(fnmatchcase(path.name, each) for each in (*_OTHER_FORMS, "config.json"))
            return path.parent == folder and bool(is_own or _VARIANT.fullmatch(path.name))

        def copy(origin: Path, place: Path) -> None:
            """`copytree` would take over read-only modes, and hide that the disk is full."""
            place.mkdir()
            for path in (path for path in origin.iterdir() if not is_left(path)):
                (copy if path.is_dir() else shutil.copyfile)(path, place / path.name)

        if self._whole.exists():
            shutil.rmtree(self._whole)
        copy(folder, self._whole)

    def _assemble(self) -> None:
        """All is written before a shard moves. Nothing loads without config.json, which is last."""
        count = len(self._entries)
        parts = [f"-{at + 1:05}-of-{count:05}" for at in range(count)] if count > 1 else [""]
        files = dict(
            zip((f"model{x}.safetensors" for x in parts), self._entries.values(), strict=True)
        )
        if count > 1:
            size_bytes = sum(entry.size_bytes for own in files.values() for entry in own.values())
            places = {name: file for file, own in files.items() for name in sorted(own)}
            index = {"metadata": {"total_size": size_bytes}, "weight_map": places}
            _write_json(self._whole / INDEX, index)
        config = json.loads((self._source.folder / "config.json").read_bytes())
        config.pop(WEIGHTS_KEY, None)
        choice, draft = self._quantizer.choice, self._work / "draft"
        config |= choice.config_changes(config) | {"quantization_config": choice.settings}
        _write_json(draft, config)
        for number, name in enumerate(files):
            (self._work / f"{number}.shard").rename(self._whole / name)
        draft.rename(self._whole / "config.json")
        self._whole.rename(self._target)


def _write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=2), "utf-8")
