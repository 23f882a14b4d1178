"""Between stored objects and torch."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from safetensors.torch import load_file
from sqlalchemy import select
from torch import Tensor

from fedforget.evidence.digests import json_sha256
from fedforget.ml.federation.context import CacheKind, History
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights, for_computing
from fedforget.protocol.spec import parameter_names
from fedforget_server.core.backend import Backend
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.blobs import Blob, Workspace, discard, keep
from fedforget_server.erasures.lifecycle import Lease
from fedforget_server.erasures.planning import Plan
from fedforget_server.erasures.tables.jobs import Artifact
from fedforget_server.registry import sums
from fedforget_server.registry.record_files import RecordsFile


def _as_array(tensor: Tensor) -> tensor_files.Array:
    """By way of its bytes, since torch gives NumPy no bfloat16."""
    values = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return values.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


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
        stretch, rows = self.plan.stretch, list(self.plan.sums.values())
        assert stretch
        assert stretch.totals
        with ThreadPoolExecutor(2) as pool:  # most of the time goes on hashes
            everyone, leavers = pool.map(
                self._total, [[stretch.totals], [row.blob for row in rows]]
            )
        return History(everyone, stretch.updates, leavers, sum(row.rounds for row in rows))

    def _total(self, blobs: list[Blob]) -> Tensor:
        manifest = self.plan.model.spec.manifest
        sizes = {spec.name: math.prod(spec.shape) for spec in manifest}
        sizes = {name: sizes[name] for name in parameter_names(manifest)}
        total = torch.zeros(sum(sizes.values()))
        views = (part.numpy() for part in total.split(list(sizes.values())))
        by_name = dict(zip(sizes, views, strict=True))
        for blob in blobs:
            with self.space.open(blob, check_hash=True) as path:
                sums.add_file(tensor_files.TensorFile(path), by_name)
        return total.to(self.device)

    def stage(self, weights: Weights) -> Blob:
        arrays = {name: _as_array(tensor) for name, tensor in weights.items()}
        return self.space.stage(tensor_files.write(arrays, self.space.new_file()))

    def load(self, kind: CacheKind, name: str) -> Weights | None:
        with self.backend.read() as db:
            artifact = db.get(Artifact, (self.plan.model.name, self._cache_name(kind, name)))
        return self.weights(artifact.blob) if artifact else None

    def save(self, kind: CacheKind, name: str, weights: Weights) -> None:
        self.keep(kind, self._cache_name(kind, name), weights, for_this_job=kind == "progress")

    def _cache_name(self, kind: CacheKind, name: str) -> str:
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
