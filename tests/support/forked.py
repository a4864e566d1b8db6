"""Runs code in a new process that has torch imported already, which saves seconds each time."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from support import TESTS

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch"])


def _run(code, cwd, variables, log):
    os.environ.clear(), os.environ.update(variables), os.chdir(cwd)
    sys.path.insert(0, str(cwd))
    os.dup2(os.open(log, os.O_WRONLY), 2)
    exec(code, {"__name__": "__main__"})


def forked(code, cwd=TESTS):
    """Returns what the code wrote to stderr. torch has read its variables before it starts."""
    with tempfile.NamedTemporaryFile() as log:
        arguments = code, cwd, dict(os.environ), log.name
        process = _context.Process(target=_run, args=arguments, daemon=True)
        process.start(), process.join()
        errors = Path(log.name).read_text("utf-8")
    assert process.exitcode == 0, errors
    return errors
