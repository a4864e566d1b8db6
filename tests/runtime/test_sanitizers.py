"""Each variant of the kernels, under each of compute-sanitizer's tools."""

import shutil
import sys

import pytest
from support import run
from support.run_variants import PARTS

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("tool", ["racecheck", "memcheck", "synccheck"])
def test_compute_sanitizer(tool, part):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    # cuda-bindings probe the driver for newer functions, which would count as errors.
    options = ("--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no")
    options += ("--kernel-name", "kns=dg_aot")
    done = run(
        *("compute-sanitizer", *options, sys.executable, "-m", "support.run_variants", part),
        PYTORCH_NO_CUDA_MEMORY_CACHING=1,
    )
    assert "variants ran" in done.stdout
