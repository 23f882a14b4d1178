"""Tensors that jobs keep for later. One is reused only if its provenance is still good."""

from collections.abc import Collection
from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.provenance import is_no_worse
from fedforget_server.core.storage.blobs import Blob, discard, keep
from fedforget_server.erasures.steps import Making
from fedforget_server.erasures.tables.jobs import Artifact, Job
from fedforget_server.registry.provenance import Lineage, Step


def find(db: Session, lineage: Lineage, name: str) -> tuple[Blob, Making] | None:
    """It must have had no more to do with any excluded data than what it was made from has."""
    artifact = db.get(Artifact, (lineage.model.name, name))
    if artifact is None:
        return None
    step = Step(**artifact.step)
    own, sources = lineage.of(replace(step, kept=[])), lineage.of(Step(step.sources))
    is_good = all(is_no_worse(own, sources, row.scope) for row in lineage.in_force)
    if not is_good or lineage.cancelled_but_left_out([step]):
        return None
    withheld = lineage.scope(step.withheld)
    by_client = {client: withheld.at(client) for client in step.clients}
    return artifact.blob, Making(step.sources, by_client, step.kept)


def save(
    db: Session, job: Job, kind: str, name: str, blob: Blob, step: Step, *, for_this_job: bool
) -> None:
    key = {"model_name": job.model_name, "name": name}
    artifact = db.get(Artifact, key) or Artifact(**key, kind=kind)
    discard(artifact.blob)
    artifact.blob, artifact.step = keep(db, blob), step.stored
    artifact.job_id = job.id if for_this_job else None
    db.add(artifact)


def drop(db: Session, blobs: Collection[Blob]) -> None:
    kept = select(Artifact).where(Artifact.blob_key.in_([blob.key for blob in blobs]))
    for artifact in db.scalars(kept):
        discard(artifact.blob)
        db.delete(artifact)
