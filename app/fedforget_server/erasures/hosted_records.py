"""Writing a model's data sets again without a batch's records, one at a time and in pieces."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedforget.protocol.api.requests import StoredItems
from fedforget.protocol.marks import FINGERPRINT
from fedforget.protocol.scope import Selection
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry.record_files import RecordsFile
from fedforget_server.registry.tables.datasets import Dataset
from fedforget_server.registry.tables.models import Model

Removed = dict[str, StoredItems]  # by kind


@dataclass
class Rewritten:
    # By the old file's key: the new file, if any record stays, and its number of records.
    datasets: dict[str, tuple[Blob | None, int]] = field(default_factory=dict)
    in_all: Removed = field(default_factory=dict)
    by_request: dict[str, Removed] = field(default_factory=lambda: defaultdict(dict))


def rewrite(
    space: Workspace,
    model: Model,
    batch: Sequence[UnlearnRequest],
    datasets: Sequence[Dataset],
    found_by_sites: Mapping[str | None, set[str]],
    *,
    dry_run: bool,
) -> Rewritten:
    """`datasets` begins with the clients'. The rest are searched for copies of their records."""
    done, scopes = Rewritten(), {request.id: request.scope for request in batch}
    copies = {r.id: _marks_of_copies(r).union(found_by_sites.get(r.id, ())) for r in batch}
    anyones = Selection(marks=frozenset().union(*found_by_sites.values()))
    has_unseen_sets = any(dataset.role != "client" for dataset in datasets)
    for dataset in datasets:
        is_hosted = dataset.role == "client"
        with space.open(dataset.blob) as path:
            file = RecordsFile(path, model.spec)
            index = file.index(model.id_key)
            goes = file.selected(Selection() if is_hosted else anyones, index)
            for request_id, scope in scopes.items():
                own = (
                    scope.at(dataset.name)
                    if is_hosted
                    else Selection(marks=frozenset(copies[request_id]))
                )
                rows = np.flatnonzero(file.selected(own, index) if own else ())
                goes[rows] = True
                _count(done.by_request[request_id], dataset, len(rows), len(file))
                if is_hosted and has_unseen_sets:
                    copies[request_id].update(index.fingerprints[row] for row in rows)
            if count := int(goes.sum()):
                _count(done.in_all, dataset, count, len(file))
                is_written = count < len(file) and not dry_run
                blob = (
                    space.stage(file.write_rows(~goes, space.new_file(), index))
                    if is_written
                    else None
                )
                done.datasets[dataset.blob_key] = blob, len(file) - count
    return done


def _marks_of_copies(request: UnlearnRequest) -> set[str]:
    records = request.scope.records.values()
    marks = {mark for own in records for mark in own if mark.startswith(FINGERPRINT)}
    if request.is_for_every_site:  # otherwise the same number may be another person's
        marks.update(name for row in request.exclusions for name in row.records or ())
    return marks


def _count(removed: Removed, dataset: Dataset, count: int, out_of: int) -> None:
    kind = "hosted records" if dataset.role == "client" else "copies in the hold-out and probes"
    items = removed.setdefault(kind, StoredItems(kind=kind, count=0, bytes=0))
    items.count += count
    items.bytes += dataset.blob.size * count // out_of
