"""The disk's tier of the cache on one worker: a file for each page.

    DIR/kv-IDENTITY/PART/KEY

IDENTITY is a hash of all that fixes a page's bits, and PART names the ranks that hold this share of
each page. A file is a SHA-256 sum, and then the page. The sum covers the identity, the part and the
key too, so a file that was cut, damaged, moved or renamed is a miss. Nothing is synced, because a
crash can only cause such a miss.
"""

import fcntl
import hashlib
import logging
import os
import re
import stat
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from redline.spec.errors import SettingError
from redline.worker.config import DiskConfig

_log = logging.getLogger(__name__)

_SUM_BYTES = 32
_FOLDER, _FILE = re.compile(r"kv-[0-9a-f]{32}"), re.compile(r"(?:[0-9a-f]{2}){20,25}")
# No page is written unless this much of the file system stays free, or a twentieth of a small one.
_SPARE_BYTES, _SPARE_SHARE = 1 << 30, 20
_WARNING_SECONDS = 600.0


class DiskCache:
    """Owns one folder of page files. The scheduler decides which to write and which to delete.

    `PageCopier` calls `write` and `delete` from one thread, and `read` from several. No method
    raises for a fault of the disk: the page is only reported as not copied.
    """

    def __init__(self, config: DiskConfig) -> None:
        """Raises SettingError if the folder cannot be used."""
        self._config, self._root = config, Path(config.folder).expanduser()
        self._name = f"kv-{config.identity}"
        self._warned_at = -_WARNING_SECONDS
        try:
            self._identity, self._folder = self._open_folders()
        except OSError as error:
            raise SettingError(
                f"--hicache-storage-dir {config.folder} cannot be used: {error.strerror}"
            ) from None
        self._files = 0  # in the folder; an estimate if several ranks write to it
        self._obsolete: deque[tuple[Path, int]] = deque()
        self._obsolete_bytes = 0

    def scan(self) -> list[bytes]:
        """Lists the pages' keys, oldest first. Call it once, before any other method."""
        found = []
        with suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    if _FILE.fullmatch(entry.name):
                        found.append((entry.stat(follow_symlinks=False).st_mtime_ns, entry.name))
        self._files = len(found)
        if self._config.removes_obsolete:
            self._obsolete += ((path, size) for _, path, size in sorted(self._obsolete_files()))
            self._obsolete_bytes = sum(size for _, size in self._obsolete)
        return [bytes.fromhex(name) for _, name in sorted(found)]

    def read(self, key: bytes, page: memoryview) -> bool:
        # Opening without blocking keeps a named pipe from hanging the thread.
        flags, stored = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, bytearray(_SUM_BYTES)
        try:
            with open(os.open(key.hex(), flags, dir_fd=self._folder), "rb", buffering=0) as file:
                size = os.readv(file.fileno(), [stored, page, bytearray(1)])
        except OSError as error:
            return self._fault(f"a file cannot be read ({error.strerror})")
        is_whole = size == _SUM_BYTES + len(page) and stored == self._sum(key, page)
        return is_whole or self._fault("a file is damaged")

    def write(self, key: bytes, page: memoryview) -> bool:
        self._files += self._config.sharers
        try:
            self._remove_obsolete(_SUM_BYTES + len(page))
            if not self._has_room(len(page)):
                return self._fault("the disk is nearly full")
            with open(self._create(key), "wb") as file:
                file.write(self._sum(key, page))
                file.write(page)
        except OSError as error:
            return self._fault(f"a file cannot be written ({error.strerror})")
        return True

    def delete(self, key: bytes) -> None:
        self._files = max(self._files - self._config.sharers, 0)
        with suppress(OSError):
            os.unlink(key.hex(), dir_fd=self._folder)

    def close(self) -> None:
        os.close(self._folder)
        os.close(self._identity)

    def _open_folders(self) -> tuple[int, int]:
        """Returns descriptors of the identity's folder and the part's."""
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        identity = _open_private(self._root / self._name)
        try:
            fcntl.flock(identity, fcntl.LOCK_SH)  # this tells other servers that it is in use
            return identity, _open_private(Path(self._config.part), identity)
        except OSError:
            os.close(identity)
            raise

    def _create(self, key: bytes) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with suppress(FileNotFoundError):  # another server with this folder may have written it
            os.unlink(key.hex(), dir_fd=self._folder)
        with suppress(FileNotFoundError):
            return os.open(key.hex(), flags, 0o600, dir_fd=self._folder)
        # The folder was deleted. Its descriptors keep their numbers, since readers may use them.
        for new, old in zip(self._open_folders(), (self._identity, self._folder), strict=True):
            os.dup2(new, old, inheritable=False)
            os.close(new)
        return os.open(key.hex(), flags, 0o600, dir_fd=self._folder)

    def _has_room(self, size: int, spares: int = 1) -> bool:
        space = os.fstatvfs(self._folder)
        spare = min(_SPARE_BYTES, space.f_blocks * space.f_frsize // _SPARE_SHARE)
        return space.f_bavail * space.f_frsize >= spares * spare + size

    def _sum(self, key: bytes, page: memoryview) -> bytes:
        digest = hashlib.sha256(f"{self._name}/{self._config.part}/{key.hex()}:".encode())
        digest.update(page)
        return digest.digest()

    def _fault(self, problem: str) -> bool:
        if time.monotonic() - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            _log.warning("In %s, %s. That only costs cache hits.", self._root, problem)
        return False

    def _obsolete_files(self) -> Iterator[tuple[float, Path, int]]:
        """The pages of other models and builds that no running server uses, with age and size."""
        for folder in self._root.glob("kv-*"):
            if folder.name != self._name and _FOLDER.fullmatch(folder.name):
                with suppress(OSError):
                    _check_unused(folder)
                    for path in folder.glob("*/*"):
                        if _FILE.fullmatch(path.name):
                            yield (status := path.lstat()).st_mtime, path, status.st_size

    def _remove_obsolete(self, file_bytes: int) -> None:
        """Deletes them as this server's pages need room, in the limit or in the file system."""
        room = self._config.limit - self._files * file_bytes * self._config.parts
        # Only one rank deletes them, so it keeps a second spare amount free for the others.
        while self._obsolete and (self._obsolete_bytes > room or not self._has_room(file_bytes, 2)):
            path, size = self._obsolete.popleft()
            self._obsolete_bytes -= size
            with suppress(OSError):
                _check_unused(path.parents[1])  # its server may have started since the scan
                path.unlink()


def _check_unused(folder: Path) -> None:
    """Raises OSError if a running server has locked this identity's folder."""
    descriptor = _open_private(folder)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)


def _open_private(path: Path, parent: int | None = None) -> int:
    """Opens a folder that only this user can enter, and makes it if need be."""
    with suppress(FileExistsError):
        os.mkdir(path, 0o700, dir_fd=parent)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(0, f"{path.name} in it belongs to another user")
    if stat.S_IMODE(status.st_mode) != 0o700:
        os.fchmod(descriptor, 0o700)
    return descriptor
