"""Writing weights as a folder that Hugging Face's `from_pretrained` loads."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from fedforget.checkpoints import adapters, folders
from fedforget.checkpoints.reading import Saved, read
from fedforget.errors import FedforgetError
from fedforget.ml.models.weights import Weights, for_saving
from fedforget.protocol.spec import listed

# Only settings are copied. Any other file may hold what the old weights learned.
ADAPTER_SETTINGS = ("adapter_config.json",)
MODEL_SETTINGS = ("config.json", "generation_config.json")


def save_like(saved: Saved, destination: Path, like: Path) -> Weights:
    """`like` is a model's or an adapter's folder, or its weights file. Returns what was saved."""
    file = folders.weights_file(like) if like.is_dir() else like
    is_adapter = file.name in folders.ADAPTER_FILES
    settings = [file.parent / name for name in (ADAPTER_SETTINGS if is_adapter else MODEL_SETTINGS)]
    if not settings[0].is_file():
        raise FedforgetError(f"To write a folder, --like needs {settings[0]}, which is missing.")
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise FedforgetError(f"{destination} is not empty. Name a new folder.")
    weights = _under_keys_of(read(file), saved, is_adapter)
    destination.mkdir(parents=True, exist_ok=True)
    name = (folders.ADAPTER_FILES if is_adapter else folders.MODEL_FILES)[0]
    save_file(for_saving(weights), destination / name, {"format": "pt"})
    for path in filter(Path.is_file, settings):
        shutil.copyfile(path, destination / path.name)
    return weights


def _under_keys_of(reference: Saved, saved: Saved, is_adapter: bool) -> Weights:
    new = {name: saved.tensors[key] for key, name in saved.names().items()}
    names = reference.names(list(new))
    if missing := [key for key in reference.tensors if names.get(key) not in new]:
        raise FedforgetError(f"These tensors are only in the --like folder: {listed(missing)}.")
    weights = {key: new[names[key]].to(old.dtype) for key, old in reference.tensors.items()}
    for key, old in reference.tensors.items():
        if weights[key].shape != old.shape:
            raise FedforgetError(
                f"{key} has shape {list(weights[key].shape)}, "
                f"but {list(old.shape)} in the --like folder."
            )
    # An adapter's folder leaves out the base, and a model's the second name of a tied tensor.
    used = set(names.values())
    rest = [name for name in new if name not in used]
    if is_adapter:
        lost = [name for name in rest if adapters.IN_ADAPTER.fullmatch(name)]
    else:
        lost = [name for name in rest if not any(torch.equal(new[name], new[n]) for n in used)]
    if lost:
        raise FedforgetError(f"The --like folder has no place for {listed(lost)}.")
    return weights
