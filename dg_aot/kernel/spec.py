"""What an operation declares of its cubins. The build reads it, without torch or the driver."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from dg_aot.compiler.own_source import own_source
from dg_aot.compiler.source import Source


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """One cubin."""

    name: str
    """The cubin's name, unique among all operations."""
    file_name: str
    """The source file, under kernels/."""
    entry_points: Mapping[str, type[ctypes.Structure]]
    """Each function's symbol, and the Python mirror of its one argument."""
    threads: int
    smem_bytes: int = 0
    prelude: str = ""
    """Definitions that come ahead of the file."""
    math_registers: int = 0
    """The registers that a math thread grows to with setmaxnreg, or 0 if the kernel has none."""

    def source(self, arch: str) -> Source:
        return own_source(self.file_name, self.prelude, arch)

    def with_watchdog(self) -> KernelSpec:
        """A variant for debugging, in which a barrier that waits for a second traps instead of
        hanging."""
        return replace(self, prelude=f"#define DG_WATCHDOG\n{self.prelude}")


@dataclass(frozen=True)
class Kernels:
    """The cubins of one operation. Its spec.py defines them as `KERNELS`."""

    generic: Callable[[], Iterable[KernelSpec]]
    """The kernels that every wheel holds, which between them serve any valid shape."""
    spec_named: Callable[[str], KernelSpec | None]
    """Returns None for the name of another operation's kernel."""

    @staticmethod
    def fixed(specs: Callable[[], Iterable[KernelSpec]]) -> Kernels:
        """The kernels of an operation that no table tunes, so that every wheel holds them all."""
        by_name = cache(lambda: {spec.name: spec for spec in specs()})
        return Kernels(lambda: by_name().values(), lambda name: by_name().get(name))


def wgmma_prelude(widths: Iterable[int], constants: Mapping[str, int], **names: str) -> str:
    """What kernels/ptx/wgmma.cuh asks for, the structure `Config`, and a macro for each name."""
    lines = [
        f"#define DG_WGMMA_WIDTHS(X) {' '.join(map(_instruction, widths))}",
        *(f"#define {macro} {name}" for macro, name in names.items()),
        "struct Config {",
        *(f"  static constexpr int {key} = {value:d};" for key, value in constants.items()),
        "};",
    ]
    return "\n".join(lines)


def _instruction(width: int) -> str:
    count = width // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    inputs = ", ".join(f'"%{count + i}"' for i in range(5))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return f'X({width}, "{registers}", {inputs}, {outputs})'
