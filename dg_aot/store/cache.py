"""The disk cache, which many processes and machines may share.

No fault of the disk fails a caller: a read then misses, and a write is dropped, with one warning.
An entry is a line of `dg_aot <version> <checksum>` and then its payload. The checksum covers the
file's name too, so that one entry cannot pass for another.

So that a write need not scan the folder, it appends a byte for each of its blocks to a tally file.
Appends need no lock. When the tally passes the limit, a scan trims the cache and corrects it.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dg_aot import settings
from dg_aot.activity import log, warn_once
from dg_aot.sizes import ceil_div
from dg_aot.store.files import Access, create, make_folder, write_atomically

MAX_BYTES = 512 << 20
LOCK_TIMEOUT_S = 60.0

_VERSION = 1
_BLOCK_BYTES = 4096  # the least that a file takes of a disk
_TRIMMED_SHARE = 7 / 8  # of the limit, which leaves room for many writes before the next scan
_TALLY = "dg-tally"
_OUR_FILE = re.compile(r"dg-([0-9a-f]{32})\.(cubin|tuning|miss)((?:\.lock|\.[0-9a-f]{16}\.tmp)?)")


class File(NamedTuple):
    path: Path
    kind: str
    """Empty for a lock or an unfinished write."""
    key: str
    size_bytes: int
    used_at: float


class Cache:
    def __init__(self) -> None:
        chosen = settings.path("DG_AOT_CACHE_DIR")
        self.folder = chosen or _default_folder()
        self._must_be_private = chosen is None

    def read(self, kind: str, key: str) -> bytes | None:
        path = self._path(kind, key)
        try:
            self._check_owner()
            status = path.stat()
            plausible = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES
            header, _, payload = (path.read_bytes() if plausible else b"").partition(b"\n")
        except FileNotFoundError:
            return None
        except OSError as error:
            self._report(error)
            return None
        if header != _header(path, payload):
            warn_once("damage", f"{path} is damaged or foreign, and is being rebuilt")
            return None
        with suppress(OSError):
            os.utime(path)
        return payload

    def write(self, kind: str, key: str, payload: bytes) -> None:
        path = self._path(kind, key)
        try:
            access, data = self._prepare(), _header(path, payload) + b"\n" + payload
            # In a sticky folder, as /tmp is, users may not change each other's files.
            mask = 0o644 if access.mode & stat.S_ISVTX else 0o666
            write_atomically(path, data, access.masked(mask))
            self._account(len(data), access)
        except OSError as error:
            self._report(error)

    @contextmanager
    def lock(self, kind: str, key: str) -> Iterator[None]:
        """Keeps other processes from making the same entry, as far as the file system allows.

        The kernel frees the lock of a killed holder. Going on without one only repeats work.
        """
        import filelock

        with ExitStack() as held:
            try:
                path, access = Path(f"{self._path(kind, key)}.lock"), self._prepare()
                with suppress(FileExistsError):  # filelock would not give it the folder's group
                    create(path, b"", access.masked(0o666))
                    self._account(0, access)
                # A soft lock would take that file for a holder, and would outlive a killed one.
                lock = filelock.UnixFileLock(
                    path, mode=Access.of(path).mode, fallback_to_soft=False
                )
                held.enter_context(lock.acquire(LOCK_TIMEOUT_S, poll_interval=0.02))
            except OSError as error:
                log.info("going on without a lock: %s", error)
            yield

    def files(self) -> list[File]:
        """The files that dg_aot wrote, and no others."""
        found = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.folder) as entries:
            for entry in entries:
                if (match := _OUR_FILE.fullmatch(entry.name)) and not entry.is_dir():
                    with suppress(FileNotFoundError):
                        status, kind = entry.stat(), "" if match[3] else match[2]
                        path = self.folder / entry.name
                        found.append(File(path, kind, match[1], status.st_size, status.st_mtime))
        return found

    def clear(self) -> list[File]:
        files = self.files()
        for path in [*(file.path for file in files), self.folder / _TALLY]:
            with suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
        return files

    def problem(self) -> str | None:
        """Why the cache cannot be written, found without writing to it."""
        try:
            self._check_owner()
        except FileNotFoundError:
            pass
        except OSError as error:
            return error.strerror or str(error)
        folder = self.folder.absolute()
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not existing.is_dir():
            return f"{existing} is no folder"
        return None if os.access(existing, os.W_OK | os.X_OK) else f"{existing} is read-only"

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / f"dg-{key}.{kind}"

    def _check_owner(self) -> None:
        # Cubins are code. A folder that the user named may be shared on purpose.
        if self._must_be_private:
            status = self.folder.stat()
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise PermissionError("other users can write to it")

    def _prepare(self) -> Access:
        """Makes the folder, and returns its access: whoever may use it may use its files."""
        if self._must_be_private:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._check_owner()
        else:
            make_folder(self.folder.absolute())
        return Access.of(self.folder)

    def _account(self, size_bytes: int, access: Access) -> None:
        path = self.folder / _TALLY
        # There may be none yet, or one from before the folder was shared.
        if is_new := not os.access(path, os.W_OK, effective_ids=True):
            write_atomically(path, b"", access.masked(0o666))
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(path, flags), "ab", buffering=0) as tally:
            tally.write(bytes(_blocks(size_bytes)))
            if is_new or tally.tell() * _BLOCK_BYTES > MAX_BYTES:
                tally.truncate(0)  # first, so that a write during the scan is not lost
                tally.write(bytes(self._trim()))

    def _trim(self) -> int:
        """Returns the number of blocks that are left."""
        files = self.files()
        blocks = sum(_blocks(file.size_bytes) for file in files)
        # Tuning results go last: they are small, and take a GPU to make again.
        for file in sorted(files, key=lambda file: (file.kind == "tuning", file.used_at)):
            if blocks * _BLOCK_BYTES <= MAX_BYTES * _TRIMMED_SHARE:
                break
            with suppress(PermissionError):  # another user's, in a sticky folder
                file.path.unlink(missing_ok=True)
                blocks -= _blocks(file.size_bytes)
        return blocks

    def _report(self, error: OSError) -> None:
        warn_once(
            f"cache {self.folder}",
            f"the cache {self.folder} cannot be used ({error.strerror or error}), so each process "
            "compiles and tunes anew; set DG_AOT_CACHE_DIR to a folder that you can write to",
        )


def _blocks(size_bytes: int) -> int:
    return max(1, ceil_div(size_bytes, _BLOCK_BYTES))


def _header(path: Path, payload: bytes) -> bytes:
    checksum = hashlib.sha256(path.name.encode() + payload).hexdigest()
    return f"dg_aot {_VERSION} {checksum}".encode()


def _default_folder() -> Path:
    import platformdirs

    try:
        folder = platformdirs.user_cache_path("dg_aot", appauthor=False)
    except RuntimeError:
        folder = Path()
    # A user with no home folder would otherwise get one named "~" in the working folder.
    temporary = Path(os.environ.get("TMPDIR") or "/tmp", f"dg_aot-{os.geteuid()}")
    return folder if folder.is_absolute() else temporary
