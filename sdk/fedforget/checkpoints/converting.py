"""`fedforget convert`: to plain safetensors, and back to the form that the user's code loads."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from fedforget.checkpoints import adapters, keys, pretrained
from fedforget.checkpoints.reading import ORDER, SUFFIXES, Saved, read
from fedforget.checkpoints.wrapping import Changes, without_averages, wrap_like
from fedforget.errors import FedforgetError
from fedforget.ml.models.weights import Weights, for_saving
from fedforget.protocol.spec import listed


def convert(source: Path, destination: Path, like: Path | None = None) -> tuple[Weights, Changes]:
    """`like` is a checkpoint of the same model. It gives names, order, types and the outer form.

    Returns the weights, and what of `like` was not carried over as it was.
    """
    saved, suffix = read(source), destination.suffix.lower()
    if like and (not suffix or destination.is_dir()):
        return pretrained.save_like(saved, destination, like), Changes()
    if suffix not in SUFFIXES:
        raise FedforgetError(
            f"{destination} must end in .safetensors, .npz or a torch suffix. "
            "A folder needs --like, and a name with no suffix."
        )
    reference = read(like) if like else None
    if reference is None:
        weights = {name: saved.tensors[key] for key, name in saved.names().items()}
    else:
        weights = _arranged_like(saved, reference)
    knows_order = (reference or saved).knows_order
    changes = Changes(dropped=list(saved.left_out))
    if suffix == ".safetensors":
        order = {ORDER: json.dumps(list(weights))} if knows_order else None
        save_file(for_saving(weights), destination, order)
    elif suffix == ".npz":
        if not knows_order:
            raise FedforgetError(_no_order(like or source))
        arrays = [t.float() if t.dtype == torch.bfloat16 else t for t in weights.values()]
        with destination.open("wb") as file:
            np.savez(file, *(tensor.numpy(force=True) for tensor in arrays))
    else:
        content, changes = wrap_like(weights, reference) if reference else (weights, changes)
        torch.save(content, destination)
    return weights, changes


def _no_order(path: object) -> str:
    return (
        f"Numbered arrays need the model's order of tensors, and {path} does not keep it. "
        "Pass --like with a state dict saved by torch."
    )


def _tied_to(weights: Weights, models: Weights) -> Weights:
    """The other names of tied tensors, which Hugging Face saves under only one."""
    given = [name for name in models if name in weights]
    return {
        name: weights[twin]
        for name in models.keys() - weights.keys()
        for twin in given
        if models[name].is_set_to(models[twin])
    }


def _arranged_like(saved: Saved, reference: Saved) -> Weights:
    if keys.is_positional(list(reference.tensors)):
        raise FedforgetError(_no_order("a file of numbered arrays"))
    if keys.is_positional(list(saved.tensors)) and not reference.knows_order:
        raise FedforgetError(_no_order("a safetensors file"))
    models = {name: reference.tensors[key] for key, name in reference.names().items()}
    weights = {name: saved.tensors[key] for key, name in saved.names(list(models)).items()}
    weights |= _tied_to(weights, models)
    in_adapter = set(filter(adapters.IN_ADAPTER.fullmatch, models))
    if in_adapter and in_adapter <= weights.keys():  # an adapter may come without its frozen base
        models = {name: model for name, model in models.items() if name in weights}
    if weights.keys() != models.keys():  # the reference may be the one with an unusual prefix
        weights = {name: saved.tensors[key] for key, name in saved.names().items()}
        names = without_averages(reference, weights).names(list(weights))
        models = {name: reference.tensors[key] for key, name in names.items()}
    if differing := sorted(weights.keys() ^ models.keys()):
        raise FedforgetError(
            f"These tensors are in only one of the two files: {listed(differing)}."
        )
    arranged = {}
    for name, model in models.items():
        if weights[name].shape != model.shape:
            raise FedforgetError(
                f"{name} has shape {list(weights[name].shape)}, "
                f"but {list(model.shape)} in the --like file."
            )
        is_counter = weights[name].is_floating_point() and not model.is_floating_point()
        arranged[name] = (weights[name].round() if is_counter else weights[name]).to(model.dtype)
    return arranged
