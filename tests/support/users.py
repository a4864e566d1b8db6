"""Acts as other users, on folders that the test makes."""

import os
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

ALICE, BOB, TEAM = 61001, 61002, 61000
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@contextmanager
def acting_as(user, *groups):
    """The user's own group has the user's number."""
    before = os.getegid(), os.getgroups()
    try:
        os.setgroups(groups)
        os.setegid(user)
        os.seteuid(user)
    except OSError as error:
        pytest.skip(f"cannot act as another user: {error}")
    else:
        yield
    finally:
        os.seteuid(0)
        os.setegid(before[0])
        os.setgroups(before[1])


def unprivileged():
    """Root reads every folder, whatever its mode."""
    return acting_as(ALICE) if os.geteuid() == 0 else nullcontext()


@contextmanager
def public_folder():
    """Unlike `tmp_path`, anyone can read it, and what is made in it."""
    umask = os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory() as name:
            os.chmod(name, 0o755)
            yield Path(name)
    finally:
        os.umask(umask)
