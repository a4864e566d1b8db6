"""nvcc, as an alternative to NVRTC.

nvcc hands its arguments on to a shell, so none of them holds a user's text: it runs in a private
folder, on fixed names that link to the user's folders.
"""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from pathlib import Path

from dg_aot.compiler.discovery import Tool
from dg_aot.compiler.source import Compiled, Source
from dg_aot.errors import CompileError

_ANCHOR = "dg_aot_instance"


class Nvcc:
    flags: tuple[str, ...] = ("--std=c++17", "--ptxas-options=--verbose")

    def __init__(self, tool: Tool) -> None:
        self.tool = tool

    def compile(self, source: Source) -> Compiled:
        try:
            with tempfile.TemporaryDirectory(prefix="dg_aot-") as folder:
                return self._compile_in(Path(folder), source)
        except OSError as error:
            raise CompileError(f"{self.tool} could not run: {error}") from error

    def _compile_in(self, folder: Path, source: Source) -> Compiled:
        text = source.text
        if source.instance:
            # Taking the address instantiates the kernel, and puts its mangled name in the PTX.
            text += f"\n__device__ auto* {_ANCHOR} = &{source.instance};\n"
        for name, content in (
            ("main/unit.cu", text),
            *((f"own/{n}", t) for n, t in source.headers),
        ):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content, "utf-8", "surrogateescape")
        links = {f"dg_aot_include_{i}_": target for i, target in enumerate(source.include_dirs)}
        for name, target in links.items():
            (folder / name).symlink_to(target)

        virtual = source.arch.replace("sm_", "compute_")
        command = [
            *(str(self.tool.path), "--cubin", "--keep", "--output-file=unit.cubin", *self.flags),
            f"--generate-code=arch={virtual},code={source.arch}",
            *(f"--include-path={name}" for name in ("own", *links)),
            "main/unit.cu",
        ]
        # These would add flags that the cache's key does not cover.
        ignored = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
        environment = {name: value for name, value in os.environ.items() if name not in ignored}
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment | {"TMPDIR": "."},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        log = (done.stdout + done.stderr).decode(errors="replace")
        for name, target in links.items():
            log = log.replace(name, target)
        if done.returncode:
            raise CompileError(f"{self.tool} rejected {source.file_name}:\n{log}")
        ptx = (folder / "unit.ptx").read_text("utf-8", "replace")
        symbol = re.search(rf"{_ANCHOR} = ([\w$]+);", ptx)
        return Compiled((folder / "unit.cubin").read_bytes(), log, symbol[1] if symbol else "", ptx)
