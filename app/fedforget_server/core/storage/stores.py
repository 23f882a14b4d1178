"""Where objects live: a folder, or any S3 store."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol
from urllib.parse import parse_qs, unquote

from minio import Minio
from minio.error import S3Error

from fedforget.errors import FedforgetError
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.settings import CredentialSource
from fedforget_server.core.storage.credentials import StandardCredentials

CHUNK = 2**20
MOST_PARTS = 10_000  # in an S3 upload
PART = 8 * CHUNK  # an object up to this size goes in one piece
# The keys run to the last "@": AWS's secrets hold "/", at which a URL parser would end the host.
S3_URL = re.compile(
    r"(?P<scheme>https?)://(?:(?P<access>[^:]+):(?P<secret>.+)@)?(?P<host>[^/@?]+)"
    r"/(?P<bucket>[^/@?]+)(?P<prefix>[^@?]*)(?:\?(?P<query>.*))?"
)
# What a bucket without Object Lock answers, and a store that has no such feature.
NO_LOCK = {"ObjectLockConfigurationNotFoundError", "NotImplemented", "MethodNotAllowed"}


class Store(Protocol):
    def prepare(self) -> None:
        """Make sure that it can be used."""

    def put(self, key: str, file: Path) -> None:
        """The file may be moved."""

    def read(self, key: str, start: int, length: int) -> Iterator[bytes]: ...

    def local_file(self, key: str, scratch: Path) -> Path:
        """The object, to be read only. It is copied to `scratch` if it has to be."""

    def delete(self, key: str) -> None:
        """Every version of it, and the parts of any upload that never finished."""

    def check_erasable(self) -> None:
        """Raises a ConflictError if `delete` may leave objects in place."""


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

    def check_erasable(self) -> None:
        """A folder has no versions and no locks."""


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class S3Store:
    def __init__(self, url: str, credentials: CredentialSource = "url") -> None:
        parts, keys_in_url = S3_URL.fullmatch(url), credentials == "url"
        if parts is None or bool(parts["secret"]) != keys_in_url:
            raise FedforgetError(
                "FEDFORGET_STORE_URL must look like https://ACCESS_KEY:SECRET_KEY@HOST:PORT/BUCKET"
                if keys_in_url
                else f"With FEDFORGET_STORE_CREDENTIALS={credentials}, "
                "FEDFORGET_STORE_URL must look like https://HOST:PORT/BUCKET"
            )
        self.bucket, folder = parts["bucket"], unquote(parts["prefix"]).strip("/")
        self.prefix = f"{folder}/" if folder else ""
        self.client = Minio(
            endpoint=parts["host"],
            access_key=unquote(parts["access"] or ""),
            secret_key=unquote(parts["secret"] or ""),
            credentials=None if keys_in_url else StandardCredentials(credentials),
            secure=parts["scheme"] == "https",
            region=dict.get(parse_qs(parts["query"]), "region", [None])[0],
        )

    def prepare(self) -> None:
        if not self.client.bucket_exists(bucket_name=self.bucket):
            try:
                self.client.make_bucket(bucket_name=self.bucket)
            except S3Error as error:
                if error.code != "BucketAlreadyOwnedByYou":  # by a replica starting beside us
                    raise

    def put(self, key: str, file: Path) -> None:
        part_size = max(PART, file.stat().st_size // MOST_PARTS + 1)
        self.client.fput_object(
            bucket_name=self.bucket,
            object_name=self.prefix + key,
            file_path=str(file),
            part_size=part_size,
        )

    def read(self, key: str, start: int, length: int) -> Iterator[bytes]:
        response = self.client.get_object(
            bucket_name=self.bucket, object_name=self.prefix + key, offset=start, length=length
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
        name = self.prefix + key
        found = self.client.list_objects(bucket_name=self.bucket, prefix=name, include_version=True)
        versions = [version for version in found if version.object_name == name]
        # A key never changes its content, so one that holds a small object never had parts.
        if not any(0 < (version.size or 0) <= PART for version in versions):
            self._abort_uploads(name)
        for version in versions:
            self.client.remove_object(
                bucket_name=self.bucket, object_name=name, version_id=version.version_id
            )

    def _abort_uploads(self, name: str) -> None:
        """The library has no public form of these two S3 calls, which is why it is pinned."""
        unfinished = self.client._list_multipart_uploads(bucket_name=self.bucket, prefix=name)
        for upload in unfinished.uploads:
            if upload.object_name == name and upload.upload_id:
                try:
                    self.client._abort_multipart_upload(
                        bucket_name=self.bucket, object_name=name, upload_id=upload.upload_id
                    )
                except S3Error as error:
                    if error.code != "NoSuchUpload":  # its sender ended it meanwhile
                        raise

    def check_erasable(self) -> None:
        try:
            self.client.get_object_lock_config(bucket_name=self.bucket)
        except S3Error as error:
            if error.code in NO_LOCK:
                return
            if error.code != "AccessDenied":
                raise
            raise ConflictError(
                "store-locked",
                f'Bucket "{self.bucket}" will not say whether it has Object Lock, so nothing can '
                "be purged. Allow s3:GetBucketObjectLockConfiguration.",
            ) from error
        raise ConflictError(
            "store-locked",
            f'Bucket "{self.bucket}" has Object Lock, so nothing in it can be purged. '
            "Move to a bucket without it, with `fedforget backup` and `fedforget restore`.",
        )
