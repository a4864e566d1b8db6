"""The cache's records of shapes that ran outside the table, and of the configs that won there.

A record names its config and no cubin, so it outlives changes to the kernels and the compiler.
"""

from __future__ import annotations

import json
from typing import NamedTuple

from dg_aot.activity import warn_once
from dg_aot.compiler.source import digest
from dg_aot.formats import DEFAULT
from dg_aot.gpus import Gpu
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.sm90.config import Config
from dg_aot.store.cache import Cache

VERSION = 1


class Request(NamedTuple):
    gpu: Gpu
    signature: Signature
    whole_k: bool = False
    """Only configs that do not split K may serve."""

    @property
    def key(self) -> str:
        *fields, recipe = self.signature
        named = [] if recipe == DEFAULT else [recipe]  # the default is no part of stored keys
        return digest(self.gpu.name, self.gpu.sms, *fields, self.whole_k, *named)

    def steps(self) -> list[Request]:
        return [self._replace(signature=step) for step in self.signature.steps()]


class Result(NamedTuple):
    request: Request
    config: Config | None = None
    """None if the shape ran on a generic kernel, untuned."""
    time_us: float | None = None


def store_result(cache: Cache, result: Result) -> None:
    gpu, signature, whole_k = result.request
    record = {
        "version": VERSION,
        "gpu": gpu.name,
        "sms": gpu.sms,
        **signature._asdict(),
        "whole_k": whole_k,
        "config": result.config and result.config.name,
        "time_us": result.time_us,
    }
    kind = "tuning" if result.config else "miss"
    cache.write(kind, result.request.key, json.dumps(record).encode())


def stored_configs(cache: Cache, request: Request) -> dict[Signature, Config]:
    """The stored config of each step of a bucket, or an empty dict. A step with no record takes its
    bucket's."""
    top = _stored_config(cache, request)
    steps = request.steps()
    return {s.signature: _stored_config(cache, s) or top for s in steps} if top else {}


def _stored_config(cache: Cache, request: Request) -> Config | None:
    result = _parse(cache.read("tuning", request.key))
    return result and result.config


def stored_results(cache: Cache) -> list[Result]:
    files = (file for file in cache.files() if file.kind in ("tuning", "miss"))
    results = (_parse(cache.read(file.kind, file.key)) for file in files)
    return sorted(filter(None, results), key=lambda result: result.request)


def _parse(payload: bytes | None) -> Result | None:
    if payload is None:
        return None
    try:
        record = {"recipe": DEFAULT} | json.loads(payload)
        if record["version"] > VERSION:
            raise ValueError(f"it has version {record['version']}")
        signature = Signature(*(record[field] for field in Signature._fields))
        request = Request(Gpu(record["gpu"], record["sms"]), signature, record["whole_k"])
        config = Config.parse(record["config"]) if record["config"] else None
        return Result(request, config, record["time_us"])
    except (ValueError, KeyError, TypeError) as error:
        warn_once("result", f"passing over a tuning result from a newer dg_aot: {error}")
        return None
