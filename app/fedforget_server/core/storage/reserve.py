"""Disk space held back for a full disk: a download has to log, and a purge has to rewrite files."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fedforget_server.core.problems import FullError

USUAL_BYTES = 256 * 2**20


class Reserve:
    """It is a file with no name, so a process that dies leaves the space free for its restart."""

    def __init__(self, folder: Path, size: int | None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._size = (
            min(USUAL_BYTES, shutil.disk_usage(folder).total // 8) if size is None else size
        )
        self._margin = self._size // 16  # for the database's next transactions
        self._file: IO[bytes] | None = None
        self._borrowers = 0

    def has_room(self, size: int = 0) -> bool:
        """Whether `size` more bytes fit beside the reserve, be it held at the moment or not."""
        with self._lock:
            return self._spare() > size

    def require_room(self, size: int = 0) -> None:
        if not self.has_room(size):
            raise FullError("disk-full", "The server's storage is full. Nothing was stored.")

    def hold(self) -> None:
        """Take the space, or take it back, if it is there to take."""
        with self._lock:
            if self._size and not self._file and not self._borrowers and self._spare() > 0:
                with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
                    file = on_failure.enter_context(tempfile.TemporaryFile(dir=self._folder))
                    os.posix_fallocate(file.fileno(), 0, self._size)
                    self._file = file
                    on_failure.pop_all()

    def release_if_full(self) -> None:
        with self._lock:
            if self._file and self._spare() <= 0:
                self._release()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """For work that needs space in order to free more. Uploads still cannot use it."""
        with self._lock:
            self._borrowers += 1
            self._release()
        try:
            yield
        finally:
            with self._lock:
                self._borrowers -= 1

    def _spare(self) -> int:
        owed = 0 if self._file else self._size
        return shutil.disk_usage(self._folder).free - owed - self._margin

    def _release(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
