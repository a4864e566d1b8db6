"""Hatch's build hook: compiles the shape tables into the wheel."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROJECT = Path(__file__).parent
sys.path.insert(0, str(PROJECT))

from dg_aot import Error, __version__, settings  # noqa: E402
from dg_aot.build import build_bundle, local_version, tables_to_build  # noqa: E402


# The base's number of type parameters differs between releases of hatchling.
class CompileTables(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="dg_aot-build-")
        in_place = version == "editable"
        folder = (PROJECT / "dg_aot" if in_place else Path(self._scratch.name)) / "_bundle"
        try:
            tables = tables_to_build(PROJECT)
            build_bundle(tables, folder, _report)
        except (Error, OSError) as error:
            sys.exit(f"dg_aot: {error}")
        if settings.shape_tables():
            self._set_version(f"{__version__}+{local_version(tables)}")
        if not in_place:
            build_data["force_include"][str(folder)] = "dg_aot/_bundle"
            build_data["force_include"][str(PROJECT / "kernels")] = "dg_aot/kernels"

    def _set_version(self, version: str) -> None:
        """A metadata hook is the public way, but hatch ignores it in a build from the sdist."""
        self.metadata._version = self.metadata._original_version = version
        if self.metadata.version != version:
            sys.exit("dg_aot: this hatchling cannot name the wheel for its tables; use 1.27")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _report(line: str) -> None:
    print(f"dg_aot: {line}", file=sys.stderr, flush=True)
