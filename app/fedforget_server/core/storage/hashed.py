"""A scratch file, with the hash that was taken as it was written."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SYNC_EVERY = 8 * 2**20


@dataclass(frozen=True)
class Hashed:
    path: Path
    sha256: str


def write_hashed(path: Path, pieces: Iterable[bytes | memoryview], *, sync: bool = False) -> Hashed:
    """With `sync` the disk works while the rest arrives, so that little is left for the end."""
    digest, synced_to = hashlib.sha256(), 0
    syncing: Future[None] | None = None
    with path.open("wb") as file, ThreadPoolExecutor(1) as pool:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
            if sync and file.tell() - synced_to > SYNC_EVERY and (not syncing or syncing.done()):
                if syncing:
                    syncing.result()  # the kernel reports a failed write only once
                syncing, synced_to = pool.submit(os.fsync, file.fileno()), file.tell()
    if syncing:
        syncing.result()
    return Hashed(path, digest.hexdigest())
