"""Generators, references and saved progress, stored with the provenance that their ledger gives."""

from dataclasses import dataclass

from fedforget.evidence.digests import json_sha256
from fedforget.ml.federation.context import CacheKind
from fedforget.ml.federation.ledger import Ledger, Source
from fedforget.ml.models.weights import Weights
from fedforget_server.erasures.assignments import Assignment, Making
from fedforget_worker.files import Files


def _sources(assignment: Assignment) -> dict[Source, str]:
    """The checkpoint behind each source that this job has."""
    start, upload = assignment.start, assignment.upload
    found: dict[Source, str] = {"original": assignment.plan.original.id}
    if start:
        found["start"] = start.checkpoint.id
    if upload:
        found["upload"] = upload.id
    if assignment.declared_start:
        found["declared"] = assignment.declared_start.id
    return found


def making_of(assignment: Assignment, ledger: Ledger) -> Making:
    sources = _sources(assignment)
    return Making(
        sorted({sources[s] for s in ledger.sources}), ledger.withheld, sorted(ledger.kept)
    )


@dataclass(frozen=True)
class StoredCache:
    assignment: Assignment
    files: Files

    def load(self, kind: CacheKind, name: str) -> tuple[Weights, Ledger] | None:
        found = self.assignment.find_artifact(self._name(kind, name))
        if found is None:
            return None
        blob, making = found
        known = _sources(self.assignment)
        sources = {source for source, checkpoint in known.items() if checkpoint in making.sources}
        if {known[source] for source in sources} != set(making.sources):
            return None
        if "start" in sources:  # the same checkpoint may also be the original, or the declared one
            sources -= {"original", "declared"}
        return self.files.weights(blob), Ledger(sources, dict(making.withheld), set(making.kept))

    def save(self, kind: CacheKind, name: str, weights: Weights, ledger: Ledger) -> None:
        blob, making = self.files.stage(weights), making_of(self.assignment, ledger)
        self.assignment.save_artifact(kind, self._name(kind, name), blob, making)

    def _name(self, kind: CacheKind, name: str) -> str:
        """What it is for. Whether it may still be used is for its provenance to say."""
        assignment, plan = self.assignment, self.assignment.plan
        purpose: list[object] = [plan.original.id]
        hosted = {client: dataset.sha256 for client, dataset in plan.hosted.items()}
        if kind == "reference":
            purpose += [hosted, sorted(plan.remote)]
        elif kind == "progress":
            # A retry's report names the sites that it saw, and vouches for the files that it saw.
            # So it may go on only from training on just those.
            orders, request = assignment.orders, assignment.request
            remote = {
                name: file for name, file in orders.files.items() if name not in orders.absent
            }
            purpose += [request.id, request.method, repr(assignment.parameters)]
            purpose += [_sources(assignment).get("start"), repr(plan.model.spec.training)]
            purpose += [hosted, remote]
        return f"{kind}/{json_sha256(purpose)}/{name}"
