"""Making files and folders that other processes, and other users, can rely on."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Access(NamedTuple):
    """Who may use a file."""

    uid: int
    gid: int
    mode: int

    @classmethod
    def of(cls, path: Path) -> Access:
        status = path.stat()
        return cls(status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode))

    def masked(self, mask: int) -> Access:
        return self._replace(mode=self.mode & mask)

    def grant(self, descriptor: int) -> None:
        """As far as the user and the file system allow. Only root can give a file away."""
        with suppress(OSError):
            os.fchown(descriptor, -1, self.gid)
        mode = self.mode
        if os.fstat(descriptor).st_gid != self.gid:
            mode = mode & ~0o070 | (mode & 0o007) << 3  # another group gets what anyone gets
        with suppress(OSError):
            os.fchmod(descriptor, mode)
            os.fchown(descriptor, self.uid, -1)


def create(path: Path, data: bytes, access: Access | None = None) -> None:
    """Fails if the file exists. `access`, if given, overrides the umask."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(path, flags, 0o600 if access else 0o666), "wb") as file:
        if access:
            access.grant(file.fileno())
        file.write(data)


def write_atomically(path: Path, data: bytes, access: Access | None = None) -> None:
    """Readers see all of the file or none."""
    temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    try:
        create(temporary, data, access)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def make_folder(folder: Path) -> None:
    """Makes the folder and its parents. Others may read them as far as the umask says, but only
    the parent's owner and group may write, and only if they could replace the folder anyway."""
    if os.path.isdir(folder):
        return
    make_folder(folder.parent)
    try:
        folder.mkdir(0o755)
    except FileExistsError:
        return
    parent, mode = Access.of(folder.parent), Access.of(folder).mode
    if parent.mode & (stat.S_IWOTH | stat.S_ISVTX):
        return
    if parent.mode & stat.S_IWGRP:
        mode = parent.mode & (mode | stat.S_ISGID | stat.S_IRWXG)
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        parent._replace(mode=mode).grant(descriptor)
    finally:
        os.close(descriptor)
