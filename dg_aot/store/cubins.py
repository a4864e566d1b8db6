"""Compiling through the disk cache: the one path of the build, the JIT and users' kernels."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from dg_aot import settings
from dg_aot.activity import count, log, warn_once
from dg_aot.compiler.source import Compiled, Source
from dg_aot.compiler.toolchain import Compiler, cubin_key
from dg_aot.errors import CompileError
from dg_aot.store.cache import Cache

_Name = TypeVar("_Name")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Cubins:
    def __init__(self, compiler: Compiler, cache: Cache) -> None:
        self.compiler = compiler
        self._cache = cache

    def stored(self, source: Source) -> Compiled | None:
        if source.included_digest is None:
            return None
        payload = self._cache.read("cubin", cubin_key(source, self.compiler))
        if payload is None:
            return None
        notes, _, cubin = payload.partition(b"\n")
        return Compiled(cubin, *json.loads(notes))

    def get(self, source: Source) -> Compiled:
        """A process uses the bytes that it compiled, and never reads its own write back."""
        if compiled := self.stored(source):
            return compiled
        key = cubin_key(source, self.compiler)
        with self._cache.lock("cubin", key):
            if compiled := self.stored(source):
                return compiled
            started = time.perf_counter()
            compiled = self.compiler.compile(source)
            count("compiled")
            log.info("compiled %s in %.2f s", source.file_name, time.perf_counter() - started)
            notes = json.dumps([compiled.log, compiled.symbol]).encode()
            self._cache.write("cubin", key, notes + b"\n" + compiled.cubin)
        _dump(key, source, compiled)
        return compiled

    def get_many(
        self, sources: Mapping[_Name, Source]
    ) -> Iterator[tuple[_Name, Compiled | CompileError]]:
        """Compiles in parallel, and yields each result as it comes."""
        pool = ThreadPoolExecutor(usable_cores(), "dg_aot-compile")
        try:
            names = {pool.submit(self.get, source): name for name, source in sources.items()}
            for future in as_completed(names):
                error = future.exception()
                yield names[future], error if isinstance(error, CompileError) else future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _dump(key: str, source: Source, compiled: Compiled) -> None:
    root = settings.path("DG_AOT_DUMP_DIR")
    if root is None:
        return
    texts = {"kernel.cu": source.text, "kernel.ptx": compiled.ptx, "kernel.log": compiled.log}
    try:
        for name, text in (texts | dict(source.headers)).items():
            (root / key / name).parent.mkdir(parents=True, exist_ok=True)
            (root / key / name).write_text(text, "utf-8", "surrogateescape")
        (root / key / "kernel.cubin").write_bytes(compiled.cubin)
    except OSError as error:
        warn_once("dump", f"DG_AOT_DUMP_DIR is {root}, which cannot be written: {error.strerror}")
    else:
        log.info("dumped %s to %s", source.file_name, root / key)
