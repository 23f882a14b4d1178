"""HTTP with safe retries, typed errors and checked downloads."""

import contextlib
import hashlib
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from fedforget.client.progress import progress_bar
from fedforget.errors import FedforgetError, ServiceError, UnreachableError, VerificationError

DEFAULT_URL = "http://127.0.0.1:8000"
PAUSES = (0.2, 1.0, 3.0)
WORTH_RETRYING = {408, 429, 502, 503, 504}
TIMEOUT = httpx.Timeout(600, connect=10)
LONG_TRANSFER = 32 * 2**20
CHUNK = 2**20


def path_of(*parts: object) -> str:
    """Each part is one segment, whatever it holds."""
    for part in map(str, parts):
        if "/" in part or part in {"", ".", ".."}:
            raise FedforgetError(
                f'"{part}" cannot be a name: it is empty, only dots, or has a "/".'
            )
    return "".join(f"/{quote(str(part), safe='')}" for part in parts)


class Transport:
    def __init__(self, url: str | None, token: str | None) -> None:
        self.url = url or os.environ.get("FEDFORGET_URL") or DEFAULT_URL
        token = (token or os.environ.get("FEDFORGET_TOKEN", "")).strip()
        if not token or not token.isascii() or not token.isprintable():
            raise FedforgetError("A valid token is needed. Pass one, or set FEDFORGET_TOKEN.")
        if not self.url.startswith(("http://", "https://")):
            raise FedforgetError(f'The URL "{self.url}" must start with http:// or https://.')
        self._http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {token}"}, timeout=TIMEOUT
        )

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, path: str, json: Any = None, **query: Any) -> Any:
        headers = _idempotency(method)
        return self._retrying(lambda: self._answer(method, path, query, json=json, headers=headers))

    def call_once(self, path: str, json: Any = None) -> httpx.Response:
        """A POST that makes a secret. Sent twice, it would make two."""
        return self._retrying(lambda: _checked(self._http.post(path, json=json)), pauses=())

    def text(self, path: str) -> str:
        return self._retrying(lambda: _checked(self._http.get(path)).text)

    def upload(
        self,
        method: str,
        path: str,
        content: bytes,
        headers: Mapping[str, str] | None = None,
        /,
        **query: Any,
    ) -> Any:
        headers = {
            **(headers or {}),
            **_idempotency(method),
            "Content-Type": "application/octet-stream",
            "Content-Length": str(len(content)),
            "X-Content-SHA256": hashlib.sha256(content).hexdigest(),
        }

        def chunks() -> Iterator[bytes]:
            with progress_bar("Uploading", len(content), len(content) > LONG_TRANSFER) as show:
                for start in range(0, len(content), CHUNK):
                    show(start)
                    yield content[start : start + CHUNK]

        return self._retrying(
            lambda: self._answer(method, path, query, content=chunks(), headers=headers)
        )

    def download(self, path: str, destination: Path, accept: str = "*/*", **query: Any) -> Path:
        """The file appears only once it is whole and, where it has an ETag, matches it."""
        partial = destination.with_name(f".{destination.name}.{secrets.token_hex(4)}.partial")

        def fetch() -> None:
            with partial.open("wb") as file:
                file.writelines(self._checked_chunks(path, query, accept))

        if not destination.parent.is_dir():
            raise FedforgetError(f"There is no folder {destination.parent} to save into.")
        try:
            self._retrying(fetch)
            return partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)

    def read(self, path: str, **query: Any) -> bytes:
        return self._retrying(lambda: b"".join(self._checked_chunks(path, query)))

    def pages(self, path: str, **query: Any) -> Iterator[Any]:
        cursor = None
        while True:
            page = self.call("GET", path, limit=1000, cursor=cursor, **query)
            yield from page["items"]
            if (cursor := page["next_cursor"]) is None:
                return

    def _checked_chunks(
        self, path: str, query: dict[str, Any], accept: str = "*/*"
    ) -> Iterator[bytes]:
        with self._http.stream(
            "GET", path, params=_given(query), headers={"Accept": accept}
        ) as response:
            headers, digest = _checked(response).headers, hashlib.sha256()
            size = int(headers.get("content-length", 0))
            with progress_bar("Downloading", size, size > LONG_TRANSFER) as show:
                for chunk in response.iter_bytes():
                    digest.update(chunk)
                    show(response.num_bytes_downloaded)
                    yield chunk
        if "etag" in headers and digest.hexdigest() not in headers["etag"]:
            raise VerificationError(f"What came from {path} does not match its SHA-256.")

    def _answer(self, method: str, path: str, query: dict[str, Any], **request: Any) -> Any:
        response = _checked(self._http.request(method, path, params=_given(query), **request))
        return response.json() if response.content else None

    def _retrying[Answer](
        self, send: Callable[[], Answer], pauses: Sequence[float] = PAUSES
    ) -> Answer:
        """A call is safe to repeat by its nature, or by its Idempotency-Key."""
        for pause in pauses:
            try:
                return send()
            except httpx.TransportError:
                pass
            except ServiceError as error:
                if error.status not in WORTH_RETRYING:
                    raise
            time.sleep(pause)
        try:
            return send()
        except httpx.TransportError as error:
            raise UnreachableError(f"No answer from {self.url}: {error}") from error


def _idempotency(method: str) -> dict[str, str]:
    return {"Idempotency-Key": secrets.token_hex(16)} if method == "POST" else {}


def _given(query: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in query.items() if value is not None}


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    code, detail = "http", f"{response.url} answered {response.status_code}."
    with contextlib.suppress(ValueError, KeyError, TypeError):  # a proxy's page, not our problem
        problem = response.json()
        code, detail = problem["type"].rpartition(":")[2], problem["detail"]
    raise ServiceError(response.status_code, code, detail)
