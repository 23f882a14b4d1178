"""Storing and finding data sets."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import discard, keep
from fedforget_server.core.storage.transfers import Upload
from fedforget_server.erasures import standing
from fedforget_server.registry import clients
from fedforget_server.registry.models import head_id
from fedforget_server.registry.record_files import RecordsFile
from fedforget_server.registry.tables.datasets import Dataset, DatasetRole
from fedforget_server.registry.tables.models import Model

HOLDOUT = ""  # its name: a model has only one


def by_name(db: Session, model_name: str, role: DatasetRole) -> dict[str, Dataset]:
    rows = db.scalars(select(Dataset).filter_by(model_name=model_name, role=role))
    return {row.name: row for row in rows}


def store(
    backend: Backend, model: Model, role: DatasetRole, name: str, upload: Upload, actor: str
) -> Dataset:
    """Replaces what was there."""
    head_id(model)  # until then, the model's shapes can still change
    file = RecordsFile(upload.path, f'Data set of {role} "{name}"' if name else "Hold-out")
    file.check(model.spec)
    if role == "client":
        _refuse_purged_records(backend, model, name, file)
    blob = upload.space.stage(upload)
    with backend.write() as db:
        key = {"model_name": model.name, "role": role, "name": name}
        dataset = db.get(Dataset, key) or Dataset(**key)
        discard(dataset.blob)
        dataset.blob, dataset.records = keep(db, blob), len(file)
        db.add(dataset)
        owners = clients.enrol(db, model, [name] if role == "client" else [])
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


def _refuse_purged_records(backend: Backend, model: Model, client: str, file: RecordsFile) -> None:
    with backend.read() as db:
        purged = [r for r in standing.requests_in_force(db, model.name) if r.purged_at]
        selection = standing.combined_scope(purged).at(client)
    if count := int(file.selected(selection, model.id_key).sum()):
        raise ConflictError(
            "forgotten-records",
            f'{count} of the records of client "{client}" were forgotten and purged. '
            "Leave them out. Nothing was stored.",
        )
