"""A file that is sent as one, and stored as stretches of several objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fedforget_server.core.storage.blobs import Blob
from fedforget_server.core.storage.stores import Store


@dataclass(frozen=True)
class Span:
    key: str
    start: int
    length: int


@dataclass(frozen=True)
class Joined:
    header: bytes
    spans: Sequence[Span]
    sha256: str = ""

    @classmethod
    def of(cls, blob: Blob) -> Joined:
        return cls(b"", [Span(blob.key, 0, blob.size)], blob.sha256)

    @property
    def size(self) -> int:
        return len(self.header) + sum(span.length for span in self.spans)

    def read(self, store: Store, start: int, stop: int) -> Iterator[bytes]:
        if start < len(self.header):
            yield self.header[start:stop]
        at = len(self.header)
        for span in self.spans:
            first, last = max(start - at, 0), min(stop - at, span.length)
            if first < last:
                yield from store.read(span.key, span.start + first, last - first)
            at += span.length
