"""Writes the target's files into a folder beside it, which takes its name when it is whole."""

from __future__ import annotations

import errno
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from dg_aot.checkpoints.matrices import Quantizer
from dg_aot.checkpoints.shards import INDEX, write_shard
from dg_aot.errors import InputValueError

# The float weights in other forms, and a download's own records.
_NOT_COPIED = (
    *("pytorch_model*", "tf_model*", "flax_model*", "consolidated*", "*.gguf", "original", "onnx"),
    *(".git", ".cache"),
)


def check_target(source: Path, target: Path) -> None:
    if source.resolve() in (target.resolve(), *target.resolve().parents):
        raise InputValueError(f"{target} lies in the source, which is never changed; name another")
    if target.exists():
        raise InputValueError(f"{target} exists, and is never overwritten; name a new folder")


class Job:
    """Finished shards wait under names that no loader looks for, so a later run can keep them."""

    def __init__(self, quantizer: Quantizer, target: Path) -> None:
        self._quantizer, self._source, self._target = quantizer, quantizer.source, target
        self._work = target.with_name(f"{target.name}.partial")
        self._whole = self._work / "whole"

    def run(self, advance: Callable[[int], None]) -> dict[str, float]:
        """Returns each matrix's relative error. `advance` hears of the source's bytes."""
        try:
            self._work.mkdir(parents=True, exist_ok=True)
            with FileLock(self._work / "lock", timeout=0):
                self._claim()
                errors: dict[str, float] = {}
                for number, path in enumerate(self._source.shards):
                    errors |= self._shard(number, path, advance)
                self._assemble()
                check_target(self._source.folder, self._target)
                self._whole.rename(self._target)
        except Timeout:
            raise InputValueError(f"another run is writing {self._target}; wait for it") from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise InputValueError(
                f"the disk that holds {self._work} is full; make room, and the same command goes "
                "on from there"
            ) from None
        shutil.rmtree(self._work, ignore_errors=True)
        return errors

    def _claim(self) -> None:
        stats = {path.name: path.stat() for path in self._source.shards}
        files = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
        text = json.dumps([files, self._quantizer.block, sorted(self._quantizer.matrices)])
        record = self._work / "job"
        if not record.exists() and {p.name for p in self._work.iterdir()} <= {"lock", "job.new"}:
            _write_whole(record, text)
        if not record.is_file() or record.read_text("utf-8") != text:
            raise InputValueError(
                f"{self._work} is not from a run with these files and options; remove it, or "
                "name another target"
            )

    def _shard(self, number: int, path: Path, advance: Callable[[int], None]) -> dict[str, float]:
        own, record = self._source.shards[path], self._work / f"{number}.errors"
        written, errors = self._work / f"{number}.shard", dict[str, float]()
        if record.exists() and (written.exists() or (self._whole / self._name(number)).exists()):
            advance(sum(entry.size_bytes for entry in own.values()))
            return dict(json.loads(record.read_bytes()))

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for name, entry in own.items():
                made, error = self._quantizer.tensors_of(name)
                errors.update({} if error is None else {name: error})
                while made:
                    yield made.popitem()
                advance(entry.size_bytes)

        write_shard(written, self._entries(path), tensors())
        _write_whole(record, json.dumps(errors))
        return errors

    def _entries(self, path: Path) -> dict[str, Any]:
        parts = map(self._quantizer.entries_of, self._source.shards[path])
        return {name: entry for part in parts for name, entry in part.items()}

    def _name(self, number: int) -> str:
        count = len(self._source.shards)
        part = f"-{number + 1:05}-of-{count:05}" if count > 1 else ""
        return f"model{part}.safetensors"

    def _assemble(self) -> None:
        """config.json comes last, since nothing loads without it."""
        folder, skips = self._source.folder, shutil.ignore_patterns(*_NOT_COPIED)
        own = {path.name for path in self._source.files} | {"config.json"}
        shutil.copytree(
            folder,
            self._whole,
            ignore=lambda at, names: {*skips(at, names), *(own if Path(at) == folder else ())},
            copy_function=self._copy,
            dirs_exist_ok=True,
        )
        for each in self._whole, *self._whole.rglob("*/"):  # they got the source's modes
            each.chmod(each.stat().st_mode | 0o200)
        places, size_bytes = dict[str, str](), 0
        for number, path in enumerate(self._source.shards):
            if (written := self._work / f"{number}.shard").exists():
                written.replace(self._whole / self._name(number))
            entries = self._entries(path)
            places |= dict.fromkeys(entries, self._name(number))
            size_bytes += sum(entry.size_bytes for entry in entries.values())
        index = {"metadata": {"total_size": size_bytes}, "weight_map": places}
        if len(self._source.shards) > 1:
            _write_whole(self._whole / INDEX, json.dumps(index, indent=2))
        config = json.loads((folder / "config.json").read_bytes())
        choice = self._quantizer.choice
        config |= choice.config_changes(config) | {"quantization_config": choice.settings}
        _write_whole(self._whole / "config.json", json.dumps(config, indent=2))

    @staticmethod
    def _copy(source: str, target: str) -> None:
        """`copytree` would gather an `OSError` with others, and hide that the disk is full."""
        try:
            shutil.copyfile(source, target)
        except OSError as error:
            raise InputValueError(
                f"{source} cannot be copied: {error.strerror}; mend that, and the same command "
                "goes on from there"
            ) from None


def _write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text, "utf-8")
    draft.replace(path)
