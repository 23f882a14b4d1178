"""Streaming files in and out over HTTP."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from anyio import from_thread
from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse

from fedforget.protocol.api.common import TENSORS
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.limits import allowance_of
from fedforget_server.core.problems import InvalidError, RangeError
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.core.storage.hashed import Hashed, write_hashed
from fedforget_server.core.storage.joined import Joined
from fedforget_server.core.storage.stores import CHUNK, FolderStore

_BINARY = {TENSORS: {"schema": {"type": "string", "format": "binary"}}}
TAKES_TENSORS: dict[str, Any] = {
    "openapi_extra": {
        "requestBody": {"required": True, "description": "safetensors", "content": _BINARY}
    }
}
GIVES_TENSORS: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        200: {"description": "A safetensors file. Its ETag is its SHA-256.", "content": _BINARY},
        206: {"description": "The range that was asked for.", "content": _BINARY},
        304: {"description": "It matches If-None-Match."},
    },
}


@dataclass(frozen=True)
class Upload(Hashed):
    space: Workspace


@dataclass(frozen=True)
class Transfer:
    """A request's body or answer as a file. For routes that run in a thread."""

    request: Request
    backend: Backend

    @contextlib.contextmanager
    def receive(
        self, model_name: str, most: int | None = None, *, to_keep: bool = True
    ) -> Iterator[Upload]:
        """`to_keep` says that the file itself is likely to be stored, not something made of it."""
        sync = to_keep and isinstance(self.backend.store, FolderStore)
        ceiling = self.backend.settings.max_upload_bytes
        allowance = allowance_of(self.request)
        allowance.most_bytes = min(most or ceiling, ceiling)
        declared = int(self.request.headers.get("content-length", 0))
        self.backend.reserve.require_room(declared if declared <= allowance.most_bytes else 0)
        with self.backend.blobs.workspace(model_name) as space:
            space.after_storing = allowance.check_token  # storing a large file takes minutes
            file = write_hashed(space.new_file(), self._body(), sync=sync)
            if self.request.headers.get("x-content-sha256", file.sha256).lower() != file.sha256:
                raise InvalidError(
                    "damaged-upload", "The body does not match X-Content-SHA256. Send it again."
                )
            yield Upload(file.path, file.sha256, space)

    def _body(self) -> Iterator[bytes]:
        """The next megabyte arrives while this thread hashes and writes the last."""
        stream = self.request.stream()

        async def next_pieces() -> list[bytes]:
            pieces, size = [], 0
            while size < CHUNK and (piece := await anext(stream, b"")):
                pieces.append(piece)
                size += len(piece)
            return pieces

        loop = from_thread.run_sync(asyncio.get_running_loop)
        arriving = asyncio.run_coroutine_threadsafe(next_pieces(), loop)
        try:
            while pieces := arriving.result():
                arriving = asyncio.run_coroutine_threadsafe(next_pieces(), loop)
                self.backend.reserve.require_room()
                yield from pieces
        finally:
            arriving.cancel()

    def send(self, stored: Blob | Joined, name: str) -> Response:
        file = stored if isinstance(stored, Joined) else Joined.of(stored)
        asked, etag = self.request.headers, f'"{file.sha256}"'
        headers = {"ETag": etag, "Accept-Ranges": "bytes", "Cache-Control": "private, no-cache"}
        known = asked.get("if-none-match", "")
        if etag in known or known == "*":
            return Response(status_code=304, headers=headers)
        wanted = asked.get("range", "") if asked.get("if-range", etag) == etag else ""
        span = byte_range(wanted, file.size)
        start, stop = span or (0, file.size)
        if span:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
        headers["Content-Length"] = str(stop - start)
        headers["Content-Disposition"] = f'attachment; filename="{name}.safetensors"'
        chunks = file.read(self.backend.store, start, stop)
        first = next(chunks)  # a store that is down gives an error, not an empty 200
        body = itertools.chain([first], chunks)
        return StreamingResponse(body, 206 if span else 200, headers, TENSORS)


def byte_range(header: str, size: int) -> tuple[int, int] | None:
    """(start, stop) of a single range. RFC 9110 lets a server ignore any other form."""
    match = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", header)
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    if first and last and int(last) < int(first):
        return None
    start = int(first) if first else max(size - int(last), 0)
    if start >= size:
        raise RangeError(
            "bad-range", f"The file has only {size} bytes.", {"Content-Range": f"bytes */{size}"}
        )
    return start, min(int(last) + 1, size) if first and last else size


async def _in_its_turn(request: Request, backend: BackendDep) -> Transfer:
    """A route names its caller before this, since the turn is the token's."""
    allowance = allowance_of(request)
    assert allowance.caller_id
    await allowance.take_turn(backend.transfers)
    return Transfer(request, backend)


TransferDep = Annotated[Transfer, Depends(_in_its_turn)]
