"""Turning the user's weights and records into what the service takes."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from fedforget.checkpoints.reading import WeightsLike, read_weights
from fedforget.errors import FedforgetError
from fedforget.ml import architectures
from fedforget.ml.models.records import by_file_name, inputs_in
from fedforget.ml.models.weights import (
    Weights,
    for_saving,
    is_as_registered,
    manifest_of,
    tensors_of,
)
from fedforget.ml.tasks.base import Batch
from fedforget.protocol.spec import Manifest, ModelSpec, TensorSpec, mismatch

LABEL_KEYS = ("labels", "label", "target", "targets", "y")


def module_with(
    source: WeightsLike, architecture: str, input_shape: tuple[int, ...], num_classes: int
) -> nn.Module:
    module = architectures.build(architecture, input_shape, num_classes, allowed=[architecture])
    weights = read_weights(source, list(tensors_of(module)))
    if fault := mismatch(manifest_of(module), {name: w.shape for name, w in weights.items()}):
        raise FedforgetError(f'These weights do not fit "{architecture}": {fault}.')
    module.load_state_dict(weights, strict=False)  # a tied tensor may be there under one name
    return module


def encode_weights(source: WeightsLike, manifest: Manifest, *, are_deltas: bool = False) -> bytes:
    return save(plain_weights(source, manifest, are_deltas=are_deltas))


def plain_weights(source: WeightsLike, manifest: Manifest, *, are_deltas: bool = False) -> Weights:
    """Without personal tensors; and without frozen ones, unless the service has to judge them."""
    specs = {spec.name: spec for spec in manifest}
    trained = [spec for spec in manifest if spec.role == "trained"]
    is_a_list = isinstance(source, list | tuple)
    weights = read_weights(source, _names_of_a_list(manifest, source) if is_a_list else list(specs))

    def is_needed(spec: TensorSpec | None, tensor: Tensor) -> bool:
        if spec is None or spec.role == "trained":
            return True
        if spec.role == "personal":
            return False
        return (
            bool(tensor.nan_to_num(0).any()) if are_deltas else not is_as_registered(tensor, spec)
        )

    weights = {name: each for name, each in weights.items() if is_needed(specs.get(name), each)}
    if are_deltas:  # a tensor that did not change may be left out
        changed = {spec.tied_to or spec.name for spec in trained if spec.name in weights}
        unchanged = (spec for spec in trained if (spec.tied_to or spec.name) not in changed)
        weights |= {spec.name: torch.zeros(spec.shape) for spec in unchanged}
    return for_saving(weights)


def _names_of_a_list(manifest: Manifest, arrays: Any) -> list[str]:
    """A list of arrays may leave out the personal tensors, the frozen ones, or both."""
    choices = [
        [spec.name for spec in manifest if spec.role in {"trained", role}]
        for role in ("trained", "frozen", "personal")
    ]
    return next(
        (names for names in choices if len(names) == len(arrays)), [s.name for s in manifest]
    )


def as_batch(inputs: Any) -> Batch:
    if isinstance(inputs, Mapping):
        return {str(name): _as_tensor(column, str(name)) for name, column in inputs.items()}
    return _as_tensor(inputs, "inputs")


def _as_tensor(values: Any, name: str) -> Tensor:
    try:
        tensor = torch.as_tensor(values.to_numpy() if hasattr(values, "to_numpy") else values)
    except (RuntimeError, TypeError, ValueError) as error:
        raise FedforgetError(
            f"{name} must be a tensor or an array of numbers, with rows of one size: {error}"
        ) from error
    if tensor.dtype in {torch.uint16, torch.uint32, torch.uint64}:
        return tensor.long()
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def inputs_and_labels(spec: ModelSpec, inputs: Any, labels: Any) -> tuple[Batch, Tensor]:
    """A dict may hold its own labels, and a language model's are its tokens unless it says so."""
    if isinstance(inputs, Mapping):
        if labels is None:
            labels = next((inputs[name] for name in LABEL_KEYS if name in inputs), None)
        if spec.named_inputs:
            wanted = {each.name for each in spec.named_inputs}
            inputs = {name: inputs[name] for name in inputs if name in wanted} or inputs
    batch = as_batch(inputs)
    if labels is None and spec.task == "causal-lm":
        main = spec.named_inputs[0].name if spec.named_inputs else ""
        labels = batch if isinstance(batch, Tensor) else batch.get(main)
    if labels is None:
        raise FedforgetError("The records have no labels.")
    return batch, _as_tensor(labels, "labels")


def encode_records(
    inputs: Batch, labels: Tensor, ids: Iterable[Any] | None, subjects: Iterable[Any] | None = None
) -> bytes:
    tensors = {**by_file_name(inputs), "labels": labels}
    for name, values in {"ids": ids, "subjects": subjects}.items():
        if values is not None:  # not in the metadata, which safetensors caps at 100 MB
            listing = bytearray(json.dumps(record_ids(values)).encode())
            tensors[name] = torch.frombuffer(listing, dtype=torch.uint8)
    return save(for_saving(tensors))


class RecordsInFile(NamedTuple):
    inputs: Batch
    labels: Tensor
    ids: list[str | int] | None
    subjects: list[str | int] | None


def read_records(path: Path) -> RecordsInFile:
    """From a file such as `encode_records` makes."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        ids, subjects = (
            json.loads(tensors[n].numpy().tobytes() if n in tensors else metadata.get(n, "null"))
            for n in ("ids", "subjects")
        )
        return RecordsInFile(inputs_in(tensors), tensors["labels"], ids, subjects)
    except (SafetensorError, ValueError, KeyError) as error:
        raise FedforgetError(f"{path} is not safetensors of inputs and labels: {error}") from error


def record_ids(ids: Iterable[Any]) -> list[str]:
    """As text. A float is refused: 17.0 would never match a request for 17."""
    plain = [value.item() if hasattr(value, "item") else value for value in ids]
    if stray := [value for value in plain if isinstance(value, float | bytes | None)]:
        raise FedforgetError(f"Ids and subjects must be text or integers, not {stray[0]!r}.")
    return list(map(str, plain))
