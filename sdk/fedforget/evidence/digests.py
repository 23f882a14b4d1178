"""Hashes of files and of JSON values."""

import hashlib
from pathlib import Path
from typing import Any

import rfc8785


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_sha256(value: Any) -> str:
    """Over the RFC 8785 canonical form, so that any language can repeat it."""
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def commitment(value: Any, salt: str) -> str:
    """Binds `value`, and reveals nothing of it to anyone who lacks the salt."""
    return json_sha256({"salt": salt, "value": value})
