"""Between stored objects and torch."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from fedforget.ml.federation.context import History
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, each_input, inputs_in
from fedforget.ml.models.weights import Weights, for_computing
from fedforget.protocol.marks import subject_mark
from fedforget.protocol.spec import Manifest, parameter_names
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.core.storage.hashed import Hashed
from fedforget_server.erasures.assignments import Model, Plan, RecordsFile, add_file


def _as_array(tensor: Tensor) -> tensor_files.Array:
    """By way of its bytes, since torch gives NumPy no bfloat16."""
    values = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return values.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


@dataclass(frozen=True)
class Files:
    """Everything that is read is first checked against its hash."""

    space: Workspace
    device: torch.device
    model: Model

    def weights(self, blob: Blob) -> Weights:
        with self.space.open(blob, check_hash=True) as path:
            return for_computing(load_file(path), self.device)

    def stored_once(self) -> Weights:
        assert self.model.frozen
        with self.space.open(self.model.frozen, check_hash=True) as path:
            return load_file(path)

    def records(self, blob: Blob, place: Callable[[Tensor], Tensor] = Tensor.cpu) -> Records:
        return self.records_and_people(blob, place)[0]

    def records_and_people(
        self, blob: Blob, place: Callable[[Tensor], Tensor]
    ) -> tuple[Records, list[str]]:
        """With the mark of each record's person, if the file says whose they are."""
        with self.space.open(blob, check_hash=True) as path:
            subjects = RecordsFile(path, self.model.spec).subjects or ()
            people = [subject_mark(self.model.id_key, subject) for subject in subjects]
            return self._records_in(path, place), people

    def hosted_site[Hosted: LocalSite](
        self, blob: Blob, network: Network, kind: type[Hosted]
    ) -> Hosted:
        with self.space.open(blob, check_hash=True) as path:
            file, records = RecordsFile(path, network.spec), self._records_in(path, network.near)
            return kind(
                network,
                records,
                file.ids,
                self.model.id_key,
                subjects=file.subjects,
                were_row_numbers=file.had_row_numbers,
            )

    def _records_in(self, path: Path, place: Callable[[Tensor], Tensor]) -> Records:
        tensors = load_file(path)
        return Records.for_model(
            self.model.spec, each_input(inputs_in(tensors), place), tensors["labels"]
        )

    def history(self, plan: Plan) -> History:
        segment, rows = plan.segment, list(plan.sums.values())
        assert segment
        assert segment.totals
        with ThreadPoolExecutor(2) as pool:  # most of the time goes on hashes
            everyone, leavers = pool.map(
                partial(self._total, plan.model.spec.manifest),
                [[segment.totals], [row.blob for row in rows]],
            )
        return History(everyone, segment.updates, leavers, sum(row.rounds for row in rows))

    def _total(self, manifest: Manifest, blobs: list[Blob]) -> Tensor:
        sizes = {spec.name: math.prod(spec.shape) for spec in manifest}
        sizes = {name: sizes[name] for name in parameter_names(manifest)}
        total = torch.zeros(sum(sizes.values()))
        views = (part.numpy() for part in total.split(list(sizes.values())))
        by_name = dict(zip(sizes, views, strict=True))
        for blob in blobs:
            with self.space.open(blob, check_hash=True) as path:
                add_file(tensor_files.TensorFile(path), by_name)
        return total.to(self.device)

    def write(self, weights: Weights) -> Hashed:
        arrays = {name: _as_array(tensor) for name, tensor in weights.items()}
        return tensor_files.write(arrays, self.space.new_file())

    def stage(self, weights: Weights) -> Blob:
        return self.space.stage(self.write(weights))
