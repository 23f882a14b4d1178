"""Between stored objects and torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sqlalchemy import select
from torch import Tensor

from fedforget.evidence.digests import file_sha256, json_sha256
from fedforget.ml.job import History, ShelfKind
from fedforget.ml.records import Records
from fedforget.ml.weights import Weights, for_computing, for_saving
from fedforget.protocol.spec import parameter_names
from fedforget_server.backend import Backend
from fedforget_server.datasets.files import RecordsFile
from fedforget_server.jobs.lifecycle import Lease
from fedforget_server.jobs.tables import Artifact
from fedforget_server.requests.planning import Plan
from fedforget_server.storage.blobs import Blob, Workspace, discard, keep
from fedforget_server.storage.hashed import Hashed


@dataclass(frozen=True)
class JobFiles:
    """Everything that is read is first checked against its hash."""

    backend: Backend
    lease: Lease
    plan: Plan
    space: Workspace
    device: torch.device

    def weights(self, blob: Blob) -> Weights:
        with self.space.open(blob, check_hash=True) as path:
            return for_computing(load_file(path), self.device)

    def records(
        self, blob: Blob, place: Callable[[Tensor], Tensor] = Tensor.cpu
    ) -> tuple[Records, list[str]]:
        with self.space.open(blob, check_hash=True) as path:
            tensors = load_file(path)
            return Records.of(place(tensors["inputs"]), tensors["labels"]), RecordsFile(path).ids

    def history(self) -> History:
        stretch, sums = self.plan.stretch, list(self.plan.sums.values())
        assert stretch
        assert stretch.totals
        leavers = self._absolute_sum(sums[0].blob)
        for row in sums[1:]:
            leavers += self._absolute_sum(row.blob)
        everyone = self._absolute_sum(stretch.totals)
        return History(everyone, stretch.updates, leavers, sum(row.rounds for row in sums))

    def _absolute_sum(self, blob: Blob) -> Tensor:
        names = parameter_names(self.plan.model.spec.manifest)
        with self.space.open(blob, check_hash=True) as path, safe_open(path, "pt") as file:
            parts = [file.get_tensor(name).reshape(-1) for name in names]
            return torch.cat(parts).to(self.device)

    def stage(self, weights: Weights) -> Blob:
        path = self.space.new_file()
        save_file(for_saving(weights), path)
        return self.space.stage(Hashed(path, file_sha256(path)))

    def load(self, kind: ShelfKind, name: str) -> Weights | None:
        with self.backend.read() as db:
            artifact = db.get(Artifact, (self.plan.model.name, self._shelf_name(kind, name)))
        return self.weights(artifact.blob) if artifact else None

    def save(self, kind: ShelfKind, name: str, weights: Weights) -> None:
        self.keep(kind, self._shelf_name(kind, name), weights, for_this_job=kind == "progress")

    def _shelf_name(self, kind: ShelfKind, name: str) -> str:
        plan, excluded = self.plan, self.plan.exclude
        if kind == "reference":
            # Reused only with the very same data left out, so it never saw the data in question.
            records = {client: sorted(ids) for client, ids in excluded.records.items()}
            hosted = {client: dataset.sha256 for client, dataset in plan.hosted.items()}
            left_out = [sorted(excluded.clients), records, sorted(excluded.classes)]
            owner = json_sha256([left_out, hosted, sorted(plan.remote), plan.start.id])
        elif kind == "progress":
            # Made for another plan, it may have seen data that has to go now.
            owner = json_sha256([self.lease.job_id, plan.start.id, plan.also_forgets])
        else:
            owner = plan.start.id
        return f"{kind}/{owner}/{name}"

    def keep(self, kind: str, name: str, weights: Weights, *, for_this_job: bool) -> Blob:
        blob = self.stage(weights)
        with self.backend.write() as db:
            job, key = self.lease.job(db), {"model_name": self.plan.model.name, "name": name}
            artifact = db.get(Artifact, key) or Artifact(**key, kind=kind)
            discard(artifact.blob)
            artifact.blob, artifact.checkpoint_id = keep(db, blob), self.plan.start.id
            artifact.job_id = job.id if for_this_job else None
            db.add(artifact)
        return blob

    def let_go(self, blobs: list[Blob]) -> None:
        kept = select(Artifact).where(Artifact.blob_key.in_([blob.key for blob in blobs]))
        with self.backend.write() as db:
            for artifact in db.scalars(kept):
                discard(artifact.blob)
                db.delete(artifact)
