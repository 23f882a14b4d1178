"""The database's record of each stored object, so that none is ever orphaned.

A row is written before its object, with an expiry. The transaction that starts to use the object
clears the expiry, and fills in its size and hash. The one that stops using it sets the expiry to
now. `sweep` deletes whatever has expired.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

from sqlalchemy import BigInteger, delete, insert, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from fedforget.errors import FedforgetError
from fedforget.evidence.digests import file_sha256
from fedforget_server.core.database import Database, Table, new_id, now
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.hashed import Hashed
from fedforget_server.core.storage.stores import Store

UNCLAIMED_FOR = timedelta(hours=6)
STORED_AT_ONCE = 3


class Blob(Table):
    __tablename__ = "blobs"

    key: Mapped[str] = mapped_column(primary_key=True)
    model_name: Mapped[str] = mapped_column(index=True)
    size: Mapped[int] = mapped_column(BigInteger)
    sha256: Mapped[str]
    expires_at: Mapped[datetime | None] = mapped_column(index=True)


def keep(db: Session, staged: Blob) -> Blob:
    """The staged blob, as a row of this transaction that will not expire."""
    blob = db.get(Blob, staged.key)
    if blob is None or (blob.expires_at and blob.expires_at <= now()):
        raise ConflictError("upload-expired", "The stored file expired unused. Send it again.")
    blob.size, blob.sha256, blob.expires_at = staged.size, staged.sha256, None
    return blob


def discard(*blobs: Blob | None) -> None:
    """Nothing may refer to these once the transaction commits."""
    for blob in filter(None, blobs):
        blob.expires_at = now()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class Blobs:
    def __init__(self, database: Database, store: Store, scratch_root: Path) -> None:
        self.database, self.store, self.scratch_root = database, store, scratch_root
        scratch_root.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def workspace(self, model_name: str) -> Iterator[Workspace]:
        new = Path(tempfile.mkdtemp(prefix="new-", dir=self.scratch_root))
        with _locked(new):  # the lock dies with the process, which is how leftovers are known
            folder = new.rename(self.scratch_root / new_id("work"))
            space = Workspace(self, model_name, folder)
            try:
                yield space
            finally:
                shutil.rmtree(folder)
                space.drop_unkept()

    def clear_abandoned_scratch(self) -> None:
        for folder in self.scratch_root.glob("work_*"):
            with contextlib.suppress(BlockingIOError, FileNotFoundError), _locked(folder):
                shutil.rmtree(folder)

    def sweep(self, keys: Iterable[str] | None = None, *, model_name: str | None = None) -> None:
        """Delete what has expired: of `keys`, of one model, or of all."""
        expired = select(Blob.key, Blob.model_name).where(Blob.expires_at <= now())
        if model_name is not None:
            expired = expired.filter_by(model_name=model_name)
        with self.database.read() as db:
            owners = {key: owner for key, owner in db.execute(expired)}  # noqa: C416
        doomed = defaultdict[str, list[str]](list)
        for key in sorted(owners if keys is None else owners.keys() & set(keys)):
            doomed[owners[key]].append(key)
        for owner, own in doomed.items():
            for start in range(0, len(own), 500):
                batch = own[start : start + 500]
                for key in batch:
                    self.store.delete(key)
                with self.database.write(owner) as db:
                    db.execute(delete(Blob).where(Blob.key.in_(batch)))


class Workspace:
    """Scratch files for one operation. What it stages and does not `keep` is dropped at its end."""

    def __init__(self, blobs: Blobs, model_name: str, folder: Path) -> None:
        self._blobs, self._model_name, self._folder = blobs, model_name, folder
        self._staged: list[str] = []
        self.after_storing: Callable[[], object] = lambda: None  # may raise, to refuse the file

    def new_file(self) -> Path:
        return self._folder / new_id("file")

    @contextlib.contextmanager
    def open(self, blob: Blob, *, check_hash: bool = False) -> Iterator[Path]:
        scratch = self.new_file()  # its own: another thread may have the same object open
        try:
            path = self._blobs.store.local_file(blob.key, scratch)
            if check_hash and file_sha256(path) != blob.sha256:
                raise FedforgetError(
                    f"Stored object {blob.key} does not match its hash. Restore it from a backup."
                )
            yield path
        finally:
            scratch.unlink(missing_ok=True)

    def stage(self, file: Hashed) -> Blob:
        [blob] = self._reserve(1)
        self._put(self._describe(blob, file), file.path)
        return blob

    @contextlib.contextmanager
    def staging(self, count: int) -> Iterator[Callable[[Hashed], Blob]]:
        """`stage` for up to `count` files, each stored while the next is being made."""
        unused, storing = iter(self._reserve(count)), deque[Future[None]]()

        def stage(file: Hashed) -> Blob:
            if len(storing) == STORED_AT_ONCE:
                storing.popleft().result()
            blob = self._describe(next(unused), file)
            storing.append(pool.submit(self._put, blob, file.path))
            return blob

        with ThreadPoolExecutor(STORED_AT_ONCE) as pool:
            yield stage
            for stored in storing:
                stored.result()

    def _reserve(self, count: int) -> list[Blob]:
        empty = {"model_name": self._model_name, "size": 0, "sha256": ""}
        rows = [
            {"key": new_id("obj"), "expires_at": now() + UNCLAIMED_FOR, **empty}
            for _ in range(count)
        ]
        if rows:
            with self._blobs.database.write(self._model_name) as db:
                db.execute(insert(Blob), rows)
        blobs = [Blob(**row) for row in rows]
        self._staged += [blob.key for blob in blobs]
        return blobs

    @staticmethod
    def _describe(blob: Blob, file: Hashed) -> Blob:
        blob.size, blob.sha256 = file.path.stat().st_size, file.sha256
        return blob

    def _put(self, blob: Blob, path: Path) -> None:
        try:
            self._blobs.store.put(blob.key, path)
        finally:  # a put that reports a failure may still have arrived
            self._delete_if_swept(blob)
        path.unlink(missing_ok=True)
        self.after_storing()

    def _delete_if_swept(self, blob: Blob) -> None:
        """A purge can sweep a row while its object is on the way. No later sweep would find that.

        If the row is still as it was reserved, any sweep of it comes after the object.
        """
        with self._blobs.database.read() as db:
            row = db.get(Blob, blob.key)
        if row and (row.expires_at is None or now() < row.expires_at == blob.expires_at):
            return
        try:
            self._blobs.store.delete(blob.key)
        except Exception:
            with self._blobs.database.write(self._model_name) as db:
                discard(db.merge(blob))  # with a row again, the next sweep deletes it
            raise

    def drop_unkept(self) -> None:
        if not self._staged:
            return
        unkept = select(Blob).where(Blob.key.in_(self._staged), Blob.expires_at.is_not(None))
        with self._blobs.database.read() as db:
            if db.scalars(unkept).first() is None:
                return
        with self._blobs.database.write(self._model_name) as db:
            discard(*db.scalars(unkept))
        self._blobs.sweep(self._staged)
