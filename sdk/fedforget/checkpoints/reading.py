"""One reader for every form of weights. Files are loaded weights-only, so none runs code."""

import argparse
import json
import os
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedforget.checkpoints import folders, keys
from fedforget.errors import FedforgetError
from fedforget.ml.models.weights import Weights
from fedforget.protocol.spec import listed

type WeightsLike = nn.Module | Mapping[str, Any] | Sequence[Any] | str | os.PathLike[str]

WRAPPERS = ("state_dict", "model", "model_state_dict")
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
SUFFIXES = (".safetensors", ".npz", *TORCH_SUFFIXES)
ORDER = "fedforget.order"  # in a safetensors file's metadata, since the format sorts its keys


@dataclass(frozen=True)
class Saved:
    """Tensors under the keys that they were saved with, and what was saved around them."""

    tensors: Weights
    wrapper: str | None = None
    beside: Mapping[str, Any] = field(default_factory=dict)
    knows_order: bool = True
    left_out: Sequence[str] = ()  # what modules' `get_extra_state` gave, if it is no tensor

    def names(self, like: Sequence[str] | None = None) -> dict[str, str]:
        is_lightning = "pytorch-lightning_version" in self.beside
        return keys.rename(list(self.tensors), like, is_lightning=is_lightning)


def read_weights(source: WeightsLike, names: Sequence[str] | None = None) -> Weights:
    """With plain keys. `names` are the model's, in order, if they are known.

    The caller judges whether they fit: a name that `source` lacks is absent, and a tensor beside
    the model's keeps its key. Tensors and arrays that are in memory are shared, not copied.
    """
    saved = read(source)
    return {name: saved.tensors[key] for key, name in saved.names(names).items()}


def read(source: WeightsLike) -> Saved:
    if isinstance(source, str | os.PathLike):
        return _read_path(Path(source))
    if isinstance(source, nn.Module):
        return _unwrap(source.state_dict())
    return _unwrap(source)


def _read_path(path: Path) -> Saved:
    if path.is_dir():
        path = folders.weights_file(path)
    if path.name.endswith(folders.INDEX):
        return _read_shards(path)
    if folders.SHARD.search(path.name):
        raise FedforgetError(
            f"{path} is only one shard. Name its folder, or the *{folders.INDEX} that lists it."
        )
    return _read_file(path)


def _read_shards(index: Path) -> Saved:
    tensors: Weights = {}
    left_out: list[str] = []
    for path, listed_keys in folders.shards(index).items():
        shard = _read_file(path)
        if differing := sorted({*shard.tensors, *shard.left_out} ^ set(listed_keys)):
            raise FedforgetError(
                f"{path} and {index.name} disagree on {listed(differing)}. "
                "They may come from different saves."
            )
        tensors |= shard.tensors
        left_out += shard.left_out
    return Saved(tensors, knows_order=False, left_out=left_out)


def _read_file(path: Path) -> Saved:
    suffix = path.suffix.lower()
    try:
        if suffix == ".safetensors":
            return _read_safetensors(path)
        if suffix == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return _unwrap(dict(arrays))
        if suffix in TORCH_SUFFIXES:
            with torch.serialization.safe_globals(_harmless_types()):
                return _unwrap(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise FedforgetError(
            f"{path} is damaged, or holds Python objects besides weights, which could run code if "
            "loaded. Save `model.state_dict()` instead."
        ) from error
    except (
        OSError,
        RuntimeError,
        ValueError,
        EOFError,
        zipfile.BadZipFile,
        SafetensorError,
    ) as error:
        raise FedforgetError(f"{path} cannot be read as {suffix} weights: {error}") from error
    raise FedforgetError(
        f"{path} is not a kind of file that can be read safely. Use {', '.join(SUFFIXES)}."
    )


def _harmless_types() -> list[Any]:
    """Data that trainers save beside their weights. None of it can run code."""
    numbers = [type(np.dtype(code)) for code in "efdbhilB?"]
    rebuilders = [np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]]
    return [argparse.Namespace, np.ndarray, np.dtype, *numbers, *rebuilders]


def _read_safetensors(path: Path) -> Saved:
    with safe_open(path, "pt") as file:
        order = json.loads((file.metadata() or {}).get(ORDER, "null"))
        tensors = {name: file.get_tensor(name) for name in order or file.keys()}
    return Saved(tensors, knows_order=order is not None)


def _unwrap(content: Any) -> Saved:
    if isinstance(content, list | tuple):
        content = {f"arr_{index}": array for index, array in enumerate(content)}
    if not isinstance(content, Mapping) or not content:
        raise FedforgetError(f"Expected a state dict or a list of arrays, not {content!r:.60}.")
    wrappers = [name for name in WRAPPERS if isinstance(content.get(name), Mapping)]
    if len(wrappers) > 1:
        raise FedforgetError(f"There are weights under each of {listed(wrappers)}. Keep only one.")
    if wrappers:
        beside = {name: value for name, value in content.items() if name != wrappers[0]}
        return replace(_unwrap(content[wrappers[0]]), wrapper=wrappers[0], beside=beside)
    left_out = _extra_state(content)
    tensors = {str(k): _as_tensor(k, value) for k, value in content.items() if k not in left_out}
    return Saved(tensors, left_out=left_out)


def _extra_state(content: Mapping[str, Any]) -> list[str]:
    """An array here was a tensor only if the whole state dict was turned into arrays."""
    has_tensors = any(isinstance(value, Tensor) for value in content.values())
    return [
        name
        for name, value in content.items()
        if str(name).rpartition(".")[2] == "_extra_state"
        and not (isinstance(value, Tensor) if has_tensors else hasattr(value, "dtype"))
    ]


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if str(getattr(value, "dtype", "")) == "bfloat16":  # ml_dtypes' type, which torch cannot read
        bits = _shareable(value.numpy() if hasattr(value, "numpy") else value).view(np.int16)
        return torch.from_numpy(bits).view(torch.bfloat16)
    if isinstance(value, np.ndarray | np.number):
        return torch.from_numpy(_shareable(value))
    if hasattr(value, "numpy"):  # Flower's Array
        return torch.from_numpy(_shareable(value.numpy()))
    raise FedforgetError(
        f'"{name}" is not a tensor, and there is no entry {listed(WRAPPERS)} to hold the weights.'
    )


def _shareable(array: Any) -> np.ndarray[Any, Any]:
    """Copied only if torch could not use its memory, as when it is read-only or reversed."""
    can_share = array.flags.writeable and all(stride >= 0 for stride in array.strides)
    return array if can_share and isinstance(array, np.ndarray) else np.array(array)
