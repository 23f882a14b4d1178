"""Storing and finding data sets."""

import contextlib
from collections.abc import Iterator

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.marks import FINGERPRINT, RecordIndex
from fedforget.protocol.scope import Selection
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import discard, keep
from fedforget_server.core.storage.transfers import Upload
from fedforget_server.registry import clients, exclusions
from fedforget_server.registry.models import head_id
from fedforget_server.registry.record_files import RecordsFile
from fedforget_server.registry.tables.datasets import Dataset, DatasetRole
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Model

HOLDOUT = ""  # its name: a model has only one


def by_name(db: Session, model_name: str, role: DatasetRole) -> dict[str, Dataset]:
    rows = db.scalars(select(Dataset).filter_by(model_name=model_name, role=role))
    return {row.name: row for row in rows}


@contextlib.contextmanager
def opened(backend: Backend, model: Model, dataset: Dataset) -> Iterator[RecordsFile]:
    with backend.blobs.workspace(dataset.model_name) as space, space.open(dataset.blob) as path:
        yield RecordsFile(path, model.spec)


class Indexes(contextlib.ExitStack):
    """Fetches and hashes each data set once, for however many requests name its records."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend, self._by_key = backend, dict[str, RecordIndex]()

    def of(self, model: Model, dataset: Dataset) -> RecordIndex:
        if dataset.blob_key not in self._by_key:
            file = self.enter_context(opened(self._backend, model, dataset))
            self._by_key[dataset.blob_key] = file.index(model.id_key)
        return self._by_key[dataset.blob_key]


def store(
    backend: Backend, model: Model, role: DatasetRole, name: str, upload: Upload, actor: str
) -> Dataset:
    """Replaces what was there."""
    head_id(model)  # until then, the model's shapes can still change
    file = RecordsFile(
        upload.path, model.spec, f'Data set of {role} "{name}"' if name else "Hold-out"
    )
    file.check()
    if role == "client":
        bind_exclusions(backend, model)  # to the rows that they meant, while those are still there
    with backend.read() as db:
        exclusions.check_no_purge_is_unfinished(db, model.name)
        earlier = by_name(db, model.name, role).get(name)
        in_force = exclusions.in_force(db, model.name, name if role == "client" else None)
    index = file.index(model.id_key)
    _refuse_purged_records(file, index, [row for row in in_force if row.purge], role, name)
    if role == "client" and earlier:
        _refuse_unrecognisable_rows(backend, model, earlier, index, in_force)
    blob = upload.space.stage(upload)
    with backend.write(model.name) as db:
        exclusions.check_no_purge_is_unfinished(db, model.name)
        purged = {row.id for row in exclusions.in_force(db, model.name) if row.purge}
        if any(row.id in purged and not row.purge for row in in_force):
            raise ConflictError("model-changed", "A purge ran during this upload. Send it again.")
        key = {"model_name": model.name, "role": role, "name": name}
        dataset = db.get(Dataset, key) or Dataset(**key)
        discard(dataset.blob)
        dataset.blob, dataset.records = keep(db, blob), len(file)
        db.add(dataset)
        owners = clients.enrol(db, model.name, [name] if role == "client" else [])
        log.record(
            db,
            actor,
            "dataset.uploaded",
            model=model.name,
            clients=[owner.pseudonym for owner in owners],
            role=role,
            records=dataset.records,
        )
    backend.blobs.sweep()
    return dataset


def bind_exclusions(backend: Backend, model: Model) -> None:
    """For records that were named before their site was hosted."""
    with backend.read() as db:
        hosted = by_name(db, model.name, "client")
        in_force = exclusions.in_force(db, model.name)
    with Indexes(backend) as indexes:
        found = {
            row.id: indexes.of(model, hosted[row.client]).binding(row.unbound)
            for row in in_force
            if row.unbound and not row.purge and row.client in hosted
        }
    if found := {
        n: binding for n, binding in found.items() if binding.marks or binding.has_subjects
    }:
        with backend.write(model.name) as db:
            for row in exclusions.in_force_from(db, model.name, min(found)):
                if row.id in found:
                    exclusions.bind(row, found[row.id])


def _refuse_purged_records(
    file: RecordsFile, index: RecordIndex, purged: list[Exclusion], role: DatasetRole, name: str
) -> None:
    scope = exclusions.combined(purged)
    marks = (mark for own in scope.records.values() for mark in own if mark.startswith(FINGERPRINT))
    selection = scope.at(name) if role == "client" else Selection(marks=frozenset(marks))
    if count := int(file.selected(selection, index).sum()):
        raise ConflictError(
            "forgotten-records",
            f"{file.subject}: {count} of the records were forgotten and purged. "
            "Leave them out. Nothing was stored.",
        )


def _refuse_unrecognisable_rows(
    backend: Backend, model: Model, earlier: Dataset, index: RecordIndex, in_force: list[Exclusion]
) -> None:
    """A record that is known only by its values is lost from sight if all values are rescaled."""
    records = [marks for row in in_force for marks in (row.records or {}).values() if marks]
    if not index.has_row_numbers or all(map(index.rows, records)):
        return
    with opened(backend, model, earlier) as file:
        before = set(file.index(model.id_key).fingerprints)
    if before.isdisjoint(index.fingerprints):
        raise ConflictError(
            "unrecognisable-records",
            f'Client "{earlier.name}" has forgotten records, and this data set has no ids and no '
            "record in common with its last one, so they could not be recognised in it. Leave them "
            "out, and give the rest ids of their own. Nothing was stored.",
        )
