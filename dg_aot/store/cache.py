"""The disk cache, which many processes and machines may share.

No fault of the disk fails a caller: a read then misses, and a write is dropped, with one warning.
An entry is a line of `dg_aot <version> <checksum>` and then its payload. The checksum covers the
file's name too, so that one entry cannot pass for another.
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
from dg_aot.store.files import write_atomically

MAX_BYTES = 512 << 20
LOCK_TIMEOUT_S = 60.0

_VERSION = 1
_FILE_BYTES = 4096  # the least that a file takes of a disk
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
            mode = self._prepare()
            write_atomically(path, _header(path, payload) + b"\n" + payload, mode)
            self._trim()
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
                path = f"{self._path(kind, key)}.lock"
                lock = filelock.UnixFileLock(path, mode=self._prepare())
                held.enter_context(lock.acquire(LOCK_TIMEOUT_S, poll_interval=0.02))
            except (filelock.Timeout, NotImplementedError) as error:
                log.info("going on without a lock: %s", error)
            except OSError as error:
                self._report(error)
            yield

    def files(self) -> list[File]:
        """The files that dg_aot wrote, and no others."""
        found = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.folder) as entries:
            for entry in entries:
                if (match := _OUR_FILE.fullmatch(entry.name)) and not entry.is_dir():
                    with suppress(FileNotFoundError):
                        status, kind = entry.stat(), "" if match[3] else match[2]
                        path = Path(entry.path)
                        found.append(File(path, kind, match[1], status.st_size, status.st_mtime))
        return sorted(found)

    def clear(self) -> list[File]:
        files = self.files()
        for file in files:
            file.path.unlink(missing_ok=True)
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

    def _prepare(self) -> int:
        """Makes the folder, and returns the mode for files: whoever may use it may use them."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._check_owner()
        return self.folder.stat().st_mode & 0o666

    def _trim(self) -> None:
        files = self.files()
        excess = sum(max(file.size_bytes, _FILE_BYTES) for file in files) - MAX_BYTES
        # Tuning results go last: they are small, and take a GPU to make again.
        for file in sorted(files, key=lambda file: (file.kind == "tuning", file.used_at)):
            if excess <= 0:
                return
            file.path.unlink(missing_ok=True)
            excess -= max(file.size_bytes, _FILE_BYTES)

    def _report(self, error: OSError) -> None:
        warn_once(
            f"cache {self.folder}",
            f"the cache {self.folder} cannot be used ({error.strerror or error}), so each process "
            "compiles and tunes anew; set DG_AOT_CACHE_DIR to a folder that you can write to",
        )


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
