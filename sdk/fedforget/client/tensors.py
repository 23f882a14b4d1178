"""Turning the user's modules, weights and records into what the service takes."""

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from fedforget.checkpoints.keys import plain_name
from fedforget.checkpoints.reading import WeightsLike, read_weights
from fedforget.errors import FedforgetError
from fedforget.ml import architectures
from fedforget.ml.models.network import fingerprint_input, logits_of
from fedforget.ml.models.weights import Weights, for_saving, manifest_of
from fedforget.protocol.spec import Manifest, mismatch


def describe(
    net: nn.Module, input_shape: Sequence[int], input_dtype: str, head: str | None
) -> tuple[dict[str, Any], bytes]:
    """A module's part of a registration, and its weights. The module is left as it is."""
    while isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        net, "_orig_mod"
    ):
        net = next(net.children())
    for name, tensor in net.state_dict().items():
        if not tensor.isfinite().all():
            raise FedforgetError(f"{name} holds NaN or infinity. Nothing was registered.")
    if head is not None and head not in dict(net.named_modules()):
        raise FedforgetError(f'The model has no module "{head}" to be its head.')
    try:
        with torch.no_grad():
            output = (
                copy.deepcopy(net).cpu().float().eval()(fingerprint_input(input_shape, input_dtype))
            )
    except (RuntimeError, ValueError) as error:
        raise FedforgetError(
            f"The model does not take {input_dtype} records of shape {tuple(input_shape)}: {error}"
        ) from error
    manifest = [
        {
            **asdict(spec),
            "name": plain_name(spec.name),
            "tied_to": spec.tied_to and plain_name(spec.tied_to),
        }
        for spec in manifest_of(net)
    ]
    described = {
        "input_shape": list(input_shape),
        "input_dtype": input_dtype,
        "head": head,
        "manifest": manifest,
        "fingerprint": logits_of(output).tolist(),
    }
    return described, save(for_saving({plain_name(n): t for n, t in net.state_dict().items()}))


def module_with(
    source: WeightsLike, architecture: str, input_shape: tuple[int, ...], num_classes: int
) -> nn.Module:
    module = architectures.build(architecture, input_shape, num_classes, allowed=[architecture])
    weights = read_weights(source, list(module.state_dict()))
    if fault := mismatch(manifest_of(module), {name: w.shape for name, w in weights.items()}):
        raise FedforgetError(f'These weights do not fit "{architecture}": {fault}.')
    module.load_state_dict(weights, strict=False)  # a tied tensor may be there under one name
    return module


def encode_weights(source: WeightsLike, manifest: Manifest, *, are_deltas: bool = False) -> bytes:
    return save(plain_weights(source, manifest, are_deltas=are_deltas))


def plain_weights(source: WeightsLike, manifest: Manifest, *, are_deltas: bool = False) -> Weights:
    weights = read_weights(source, [spec.name for spec in manifest])
    if are_deltas:  # a tensor that did not change may be left out
        changed = {spec.tied_to or spec.name for spec in manifest if spec.name in weights}
        unchanged = (spec for spec in manifest if (spec.tied_to or spec.name) not in changed)
        weights |= {spec.name: torch.zeros(spec.shape) for spec in unchanged}
    return for_saving(weights)


def encode_records(inputs: Any, labels: Any, ids: Iterable[str | int] | None) -> bytes:
    try:
        tensors = {"inputs": torch.as_tensor(inputs), "labels": torch.as_tensor(labels)}
    except (RuntimeError, TypeError, ValueError) as error:
        raise FedforgetError(
            f"inputs and labels must be tensors or arrays of numbers: {error}"
        ) from error
    if tensors["inputs"].dtype == torch.float64:
        tensors["inputs"] = tensors["inputs"].float()
    if ids is not None:  # not in the metadata, which safetensors caps at 100 MB
        listing = bytearray(json.dumps(record_ids(ids)).encode())
        tensors["ids"] = torch.frombuffer(listing, dtype=torch.uint8)
    return save(for_saving(tensors))


def read_records(path: Path) -> tuple[Tensor, Tensor, list[str | int] | None]:
    """The inputs, labels and ids in a file such as `encode_records` makes."""
    try:
        with safe_open(path, "pt") as file:
            tensors, in_metadata = file.keys(), (file.metadata() or {}).get("ids", "null")
            listing = file.get_tensor("ids").numpy().tobytes() if "ids" in tensors else in_metadata
            ids = json.loads(listing)
            return file.get_tensor("inputs"), file.get_tensor("labels"), ids
    except (SafetensorError, ValueError) as error:
        raise FedforgetError(f"{path} is not safetensors of inputs and labels: {error}") from error


def record_ids(ids: Iterable[Any]) -> list[str]:
    """As text. A float is refused: 17.0 would never match a request for 17."""
    plain = [value.item() if hasattr(value, "item") else value for value in ids]
    if stray := [value for value in plain if isinstance(value, float | bytes | None)]:
        raise FedforgetError(f"Record ids must be text or integers, not {stray[0]!r}.")
    return list(map(str, plain))
