"""Between the model's tensors and the arrays that a Flower app exchanges."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord

from fedforget.checkpoints.keys import is_positional, rename
from fedforget.errors import FedforgetError
from fedforget.ml.models.weights import Weights
from fedforget.protocol.spec import ModelSpec, TensorSpec, listed

logger = logging.getLogger("flwr.fedforget")


class Layout:
    """An app may omit buffers and frozen or personal tensors, and number or prefix the rest."""

    def __init__(self, spec: ModelSpec, keys: Sequence[str]) -> None:
        """With no `keys`, the app exchanges the whole state dict."""
        self._spec, self._names = spec, {each.name: each.name for each in spec.manifest}
        self._unsent: Weights = {}  # buffers that no round changes, though a checkpoint has them
        try:
            self._names = _names_by_key(spec, keys) if keys else self._names
        except FedforgetError as error:
            logger.warning("The initial arrays do not fit, so all tensors are sent. %s", error)

    def adopt(self, weights: Weights) -> ArrayRecord:
        """Flower's arrays are NumPy's, which has no bfloat16. Float32 holds each value exactly."""
        self._unsent = {s.name: weights[s.name] for s in _left_out(self._spec, self._names)}
        chosen = {key: weights[name] for key, name in self._names.items()}
        return ArrayRecord(
            {key: w.float() if w.dtype == torch.bfloat16 else w for key, w in chosen.items()}
        )

    def named(self, arrays: ArrayRecord) -> dict[str, Any]:
        """Under the model's names. It stays as it is if a strategy then changes the record."""
        if not arrays.keys() <= self._names.keys():
            return dict(arrays)
        return {**self._unsent, **{self._names[key]: array for key, array in arrays.items()}}


def _names_by_key(spec: ModelSpec, keys: Sequence[str]) -> dict[str, str]:
    known = [each.name for each in spec.manifest]
    candidates = _list_of(spec, len(keys)) if is_positional(keys) else known
    found = rename(keys, candidates, is_lightning=False)
    if stray := [key for key in keys if found.get(key) not in known]:
        raise FedforgetError(f"The model has no {listed(stray)}.")
    if missing := [each.name for each in _left_out(spec, found) if each.kind == "parameter"]:
        raise FedforgetError(f"They lack {listed(missing)}, which are not frozen or personal.")
    return {key: found[key] for key in keys}


def _list_of(spec: ModelSpec, length: int) -> list[str]:
    """The tensors that a list of this length holds. Whole state dicts are tried first."""
    for kinds in ({"parameter", "buffer", "counter"}, {"parameter"}):
        for roles in ({"frozen", "personal"}, set(), {"frozen"}, {"personal"}):
            chosen = [s for s in spec.manifest if s.kind in kinds and s.role in {"trained", *roles}]
            if len(chosen) == length:
                return [each.name for each in chosen]
    raise FedforgetError(f"No part of the model has {length} tensors.")


def _left_out(spec: ModelSpec, names: dict[str, str]) -> list[TensorSpec]:
    sent = set(names.values())
    owners = {each.tied_to or each.name for each in spec.exchanged if each.name in sent}
    return [each for each in spec.exchanged if (each.tied_to or each.name) not in owners]
