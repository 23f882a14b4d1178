"""New weights in the outer form of an old checkpoint, without anything that the old one learned.

An optimizer's moments, an average of old weights or a second head would carry forgotten data along.
"""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fedforget.checkpoints import averages
from fedforget.checkpoints.reading import Saved
from fedforget.ml.models.weights import Weights

PLAIN = (type(None), int, float, str, np.number, np.bool_, torch.dtype, torch.device)
# Settings such as each channel's mean are shorter. A longer list may be a tensor's `tolist()`.
MOST_FLOATS_IN_A_SETTING = 16


@dataclass
class Changes:
    """Entries of the old checkpoint, by their path in it."""

    dropped: list[str] = field(default_factory=list)
    restarted: list[str] = field(default_factory=list)  # averages that now hold the new weights


def wrap_like(weights: Weights, reference: Saved) -> tuple[dict[str, Any], Changes]:
    changes = Changes()
    model = without_averages(reference, weights)
    new = averages.replacements(reference.tensors, weights)
    changes.restarted += dict.fromkeys(key.split(".")[0] for key in new if key not in model.tensors)
    names = model.names(list(weights))
    new |= {key: weights[name] for key, name in names.items() if name in weights}
    changes.dropped += [key for key in reference.tensors if key not in new]
    changes.dropped += reference.left_out
    state = {key: new[key] for key in reference.tensors if key in new}
    if reference.wrapper is None:
        return state, changes
    return {**_cleaned(reference.beside, "", weights, changes), reference.wrapper: state}, changes


def without_averages(reference: Saved, weights: Weights) -> Saved:
    """A file that holds nothing but an average is left whole: that is its model."""
    slots = averages.replacements(reference.tensors, weights)
    rest = {key: tensor for key, tensor in reference.tensors.items() if key not in slots}
    return Saved(rest or reference.tensors, reference.wrapper, reference.beside)


def _cleaned(
    entries: Mapping[Any, Any], prefix: str, weights: Weights, changes: Changes
) -> dict[Any, Any]:
    tensors = {f"{prefix}{k}": v for k, v in entries.items() if isinstance(v, torch.Tensor)}
    new = averages.replacements(tensors, weights)
    if new:
        changes.restarted.append(prefix.removesuffix(".") or next(iter(new)))
    kept: dict[Any, Any] = {}
    for name, value in entries.items():
        path = f"{prefix}{name}"
        if path in new:
            kept[name] = new[path]
        elif not _may_be_learned(value):
            kept[name] = value
        elif isinstance(value, argparse.Namespace):
            kept[name] = argparse.Namespace(**_cleaned(vars(value), f"{path}.", weights, changes))
        elif isinstance(value, Mapping) and not _is_all_or_nothing(name, value):
            if rest := _cleaned(value, f"{path}.", weights, changes):
                kept[name] = rest
        else:
            changes.dropped.append(path)
    return kept


def _is_all_or_nothing(name: object, value: Mapping[Any, Any]) -> bool:
    """An optimizer, or a Lightning callback, fails on a state that has parts missing."""
    return "param_groups" in value or name == "callbacks"


def _may_be_learned(value: Any) -> bool:
    """Only what is known to be plain passes: bytes, for one, may be a whole saved model."""
    if isinstance(value, Mapping):
        return any(map(_may_be_learned, [*value, *value.values()]))
    if isinstance(value, argparse.Namespace):
        return _may_be_learned(vars(value))
    if isinstance(value, list | tuple | set):
        items = list(_flattened(value))
        floats = sum(isinstance(item, float | np.floating) for item in items)
        return floats > MOST_FLOATS_IN_A_SETTING or any(map(_may_be_learned, items))
    return not isinstance(value, PLAIN)


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _flattened(item)
    else:
        yield value
