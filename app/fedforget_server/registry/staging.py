"""A round's files arrive one by one, and count for nothing until the round is committed."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import Blob, discard, keep
from fedforget_server.core.storage.tensor_files import TensorFile
from fedforget_server.core.storage.transfers import Upload
from fedforget_server.core.storage.weights import WeightsFile
from fedforget_server.registry import base_check, checkpoints, exclusions, frozen, history
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.models import Model
from fedforget_server.registry.tables.rounds import RESULT, Round, Update

UpdateKind = Literal["weights", "delta"]


@dataclass(frozen=True)
class Slot:
    """Where a round goes, and the checkpoint that it says it started from."""

    model: Model
    run: str
    number: int
    base_id: str

    @classmethod
    def of(cls, db: Session, model: Model, number: int, run: str | None, base: str | None) -> Slot:
        run = run or history.latest_run(db, model.name)
        return cls(model, run, number, base or checkpoints.get_head(db, model).id)

    @property
    def key(self) -> dict[str, object]:
        return {"model_name": self.model.name, "run": self.run, "number": self.number}

    def committed(self, db: Session) -> Round | None:
        return db.scalar(select(Round).filter_by(**self.key))

    def updates(self, db: Session) -> dict[str, Update]:
        rows = db.scalars(select(Update).filter_by(**self.key))
        return {row.client: row for row in sorted(rows, key=lambda row: row.client)}

    def check_open(self, db: Session, clients: list[str]) -> Checkpoint:
        """The base, if a round with these clients may be built on it now."""
        model = get_model(db, self.model.name)
        base = checkpoints.get_checkpoint(db, self.base_id, model.name)
        exclusions.check_training_allowed(db, model.name, clients)
        if base.id != model.head_checkpoint_id:
            raise ConflictError(
                "stale-base",
                f"Round {self.number} was built on {base.id}, but the head of "
                f'"{model.name}" is {model.head_checkpoint_id}. Train on from the head.',
            )
        return base

    def differs(self) -> ConflictError:
        return ConflictError(
            "round-committed",
            f'Round {self.number} of run "{self.run}" is already committed, with other content. '
            "If training started again, record it under a new run.",
        )


def stage(
    backend: Backend,
    slot: Slot,
    client: str,
    examples: float,
    upload: Upload | None,
    kind: UpdateKind = "weights",
    trusted_by: str | None = None,
) -> Update:
    """Keep a client's update, or the round's `RESULT`. No upload: the client is left out.

    `trusted_by` is a caller who vouches that it was trained from its base. The log says so.
    """
    sha256 = upload.sha256 if upload else None
    with backend.read() as db:
        if repeated := _repeated(db, slot, client, examples, sha256):
            return repeated
        base = slot.check_open(db, [client] if upload else [])
        ways_back = [] if trusted_by else get_model(db, slot.model.name).ways_back
    blob = _store(slot, client, upload, kind, base, ways_back) if upload else None
    with backend.write(slot.model.name) as db:
        if repeated := _repeated(db, slot, client, examples, sha256):
            return repeated
        slot.check_open(db, [client] if upload else [])
        update = db.get(Update, {**slot.key, "client": client}) or Update(**slot.key, client=client)
        replaced = update.blob
        discard(replaced)
        update.base_id, update.examples, update.sha256 = base.id, examples, sha256
        update.blob = keep(db, blob) if blob else None
        db.add(update)
        if trusted_by:
            log.record(
                db, trusted_by, "round.base-trusted", model=slot.model.name, number=slot.number
            )
    if replaced:
        backend.blobs.sweep([replaced.key])
    return update


def _repeated(
    db: Session, slot: Slot, client: str, examples: float, sha256: str | None
) -> Update | None:
    """In a committed round, only the very same upload is accepted again."""
    if slot.committed(db) is None:
        return None
    known = db.get(Update, {**slot.key, "client": client}) or Update(client=client, examples=0)
    if (known.examples, known.sha256) != (examples, sha256):
        raise slot.differs()
    return known


def _store(
    slot: Slot,
    client: str,
    upload: Upload,
    kind: UpdateKind,
    base: Checkpoint,
    ways_back: list[base_check.WayBack],
) -> Blob:
    manifest, space = slot.model.spec.manifest, upload.space
    subject = f"Round {slot.number}, " + (f'client "{client}"' if client else "result")
    with ExitStack() as stack:

        @cache
        def base_file() -> WeightsFile:
            return WeightsFile(stack.enter_context(space.open(checkpoints.file_of(base))), manifest)

        if client == RESULT:
            stored = checkpoints.as_registered(upload, slot.model, subject)
        else:
            file = WeightsFile(upload.path, manifest, subject)
            frozen.check_unchanged(space, slot.model, file, is_delta=kind == "delta")
            stored = file.write_delta(None if kind == "delta" else base_file(), space.new_file())
        moved, is_delta = TensorFile(stored.path), client != RESULT
        base_check.check(ways_back, subject, moved, lambda: base_file().file, is_delta=is_delta)
    return space.stage(stored)


def abandon(db: Session, updates: list[Update]) -> None:
    """Drop those of these that were never committed."""
    for update in updates:
        if not update.committed:
            discard(update.blob)
            db.delete(update)


def abandon_all(db: Session, model_name: str) -> None:
    """For when the head moves: whatever is still staged can then never be committed."""
    staged = select(Update).filter_by(model_name=model_name, committed=False)
    abandon(db, list(db.scalars(staged)))
