"""CUDA's tools, which a machine may lack."""

import pytest

from dg_aot import CompileError
from dg_aot.compiler.discovery import find_tool


def skip_without(tool):
    try:
        find_tool(tool)
    except CompileError:
        pytest.skip(f"needs {tool}")
