"""Where objects live: a folder, or any S3 store."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol
from urllib.parse import parse_qs, unquote, urlsplit

from minio import Minio
from minio.error import S3Error

from fedforget.errors import FedforgetError

CHUNK = 2**20
MOST_PARTS = 10_000  # in an S3 upload


class Store(Protocol):
    def prepare(self) -> None:
        """Make sure that it can be used."""

    def put(self, key: str, file: Path) -> None:
        """The file may be moved."""

    def read(self, key: str, start: int, length: int) -> Iterator[bytes]: ...

    def local_file(self, key: str, scratch: Path) -> Path:
        """The object, to be read only. It is copied to `scratch` if it has to be."""

    def delete(self, key: str) -> None:
        """Every version of it."""


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prepare(self) -> None:
        self.folder.mkdir(exist_ok=True)

    def put(self, key: str, file: Path) -> None:
        # The row that names this object is durable, so the object has to be too.
        _sync(file)
        file.replace(self.folder / key)
        _sync(self.folder)

    def read(self, key: str, start: int, length: int) -> Iterator[bytes]:
        with (self.folder / key).open("rb", buffering=0) as file:
            file.seek(start)
            while length and (chunk := file.read(min(CHUNK, length))):
                length -= len(chunk)
                yield chunk

    def local_file(self, key: str, scratch: Path) -> Path:
        return self.folder / key

    def delete(self, key: str) -> None:
        (self.folder / key).unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class S3Store:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.bucket = parts.path.strip("/")
        if parts.scheme not in {"http", "https"} or not self.bucket or not parts.password:
            raise FedforgetError(
                "FEDFORGET_STORE_URL must look like https://ACCESS_KEY:SECRET_KEY@HOST:PORT/BUCKET."
            )
        self.client = Minio(
            endpoint=parts.netloc.rpartition("@")[2],
            access_key=unquote(parts.username or ""),
            secret_key=unquote(parts.password),
            secure=parts.scheme == "https",
            region=dict.get(parse_qs(parts.query), "region", [None])[0],
        )

    def prepare(self) -> None:
        if not self.client.bucket_exists(bucket_name=self.bucket):
            try:
                self.client.make_bucket(bucket_name=self.bucket)
            except S3Error as error:
                if error.code != "BucketAlreadyOwnedByYou":  # by a replica starting beside us
                    raise

    def put(self, key: str, file: Path) -> None:
        part_size = max(8 * CHUNK, file.stat().st_size // MOST_PARTS + 1)
        self.client.fput_object(
            bucket_name=self.bucket, object_name=key, file_path=str(file), part_size=part_size
        )

    def read(self, key: str, start: int, length: int) -> Iterator[bytes]:
        response = self.client.get_object(
            bucket_name=self.bucket, object_name=key, offset=start, length=length
        )
        try:
            yield from response.stream(CHUNK)
        finally:
            response.close()
            response.release_conn()

    def local_file(self, key: str, scratch: Path) -> Path:
        with scratch.open("wb") as file:
            file.writelines(self.read(key, 0, 0))  # a length of 0 means all
        return scratch

    def delete(self, key: str) -> None:
        versions = self.client.list_objects(
            bucket_name=self.bucket, prefix=key, include_version=True
        )
        for version in list(versions):
            self.client.remove_object(
                bucket_name=self.bucket, object_name=key, version_id=version.version_id
            )
