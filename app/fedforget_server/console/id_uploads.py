"""Ids that were pasted into a form, or uploaded with it."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from starlette.datastructures import UploadFile

from fedforget.errors import FedforgetError
from fedforget.id_files import read_ids
from fedforget.protocol.api.requests import MOST_IDS
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import InvalidError


def lines_of(text: str) -> list[str]:
    return [line for line in map(str.strip, text.splitlines()) if line]


def read_upload[Value](
    backend: Backend, upload: UploadFile, read: Callable[[Path], Value]
) -> Value:
    name, content = upload.filename or "", upload.file.read()
    suffix = re.search(r"\.[A-Za-z0-9]{1,8}\Z", name)  # all of its name that reaches the disk
    with backend.blobs.workspace("") as space:
        path = space.new_file().with_suffix(suffix[0] if suffix else "")
        path.write_bytes(content)
        try:
            return read(path)
        except FedforgetError as error:
            message = str(error).replace(str(path), name)
            raise InvalidError("bad-file", f"{message} Then choose the file again.") from error


def ids_in(backend: Backend, upload: UploadFile, column: str | None) -> list[str]:
    name, ids = upload.filename, read_upload(backend, upload, partial(read_ids, column=column))
    if len(ids) > MOST_IDS:
        raise InvalidError(
            "bad-file", f"{name} has {len(ids):,} ids. A request takes {MOST_IDS:,} at most."
        )
    if broken := next((each for each in ids if lines_of(each) != [each]), None):
        raise InvalidError("bad-file", f"{name}: the id {broken[:80]!r} is not one line of text.")
    return ids
