"""A scratch file, with the hash that was taken as it was written."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Hashed:
    path: Path
    sha256: str


def write_hashed(path: Path, pieces: Iterable[bytes | memoryview]) -> Hashed:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
    return Hashed(path, digest.hexdigest())
