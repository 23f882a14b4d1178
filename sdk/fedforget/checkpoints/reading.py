"""One reader for every form of weights. Files are loaded weights-only, so none runs code."""

import argparse
import json
import os
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedforget.checkpoints import keys
from fedforget.errors import FedforgetError
from fedforget.ml.models.weights import Weights
from fedforget.protocol.spec import listed

WeightsLike: TypeAlias = nn.Module | Mapping[str, Any] | Sequence[Any] | str | os.PathLike[str]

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

    def names(self, like: Sequence[str] | None = None) -> dict[str, str]:
        is_lightning = "pytorch-lightning_version" in self.beside
        return keys.rename(list(self.tensors), like, is_lightning=is_lightning)


def read_weights(source: WeightsLike, names: Sequence[str] | None = None) -> Weights:
    """With plain keys. `names` are the model's, in order, if they are known."""
    saved = read(source)
    return {name: saved.tensors[key] for key, name in saved.names(names).items()}


def read(source: WeightsLike) -> Saved:
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source))
    if isinstance(source, nn.Module):
        return _unwrap(source.state_dict())
    return _unwrap(source)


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
        return Saved(_unwrap(content[wrappers[0]]).tensors, wrappers[0], beside)
    return Saved({str(name): _as_tensor(name, value) for name, value in content.items()})


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if str(getattr(value, "dtype", "")) == "bfloat16":  # ml_dtypes' type, which torch cannot read
        bits = np.array(value.numpy() if hasattr(value, "numpy") else value).view(np.int16)
        return torch.from_numpy(bits).view(torch.bfloat16)
    if isinstance(value, np.ndarray | np.number):
        return torch.from_numpy(np.array(value))
    if hasattr(value, "numpy"):  # Flower's Array
        return torch.from_numpy(np.array(value.numpy()))
    raise FedforgetError(
        f'"{name}" is not a tensor, and there is no entry {listed(WRAPPERS)} to hold the weights.'
    )
