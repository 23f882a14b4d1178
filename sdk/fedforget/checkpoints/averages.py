"""Finding where a checkpoint keeps a running average of the model's weights."""

import re
from collections.abc import Mapping

from torch import Tensor

from fedforget.checkpoints.keys import plain_name
from fedforget.ml.models.weights import Weights

AVERAGE = re.compile(r"(?<![a-z])(?:ema|swa|avg|averaged?|shadow)(?![a-z])|EMA|Ema")
# The settings and step counts of LitEma, torch's AveragedModel and ema-pytorch. None is learned.
BOOKKEEPING = {"decay", "num_updates", "n_averaged", "step", "initted"}


def replacements(tensors: Mapping[str, Tensor], weights: Weights) -> Weights:
    """What each key of an average should hold, for it to start again from `weights`."""
    by_flat_name: dict[str, list[str]] = {}
    for name in weights:
        by_flat_name.setdefault(_flat(name), []).append(name)
    new: Weights = {}
    for key, old in tensors.items():
        parts = plain_name(key).split(".")
        # The longest ending that is a name wins, so a layer that is called "ema" is no average.
        for start in range(len(parts)):
            if names := by_flat_name.get(_flat("".join(parts[start:]))):
                fits = len(names) == 1 and weights[names[0]].shape == old.shape
                if fits and AVERAGE.search(".".join(parts[:start])):
                    new[key] = weights[names[0]].to(old.dtype, copy=True)
                break
        else:
            if parts[-1] in BOOKKEEPING and old.numel() == 1 and AVERAGE.search(key):
                new[key] = old.clone()  # torch saves all of the storage that a view looks into
    return new


def _flat(name: str) -> str:
    """A buffer's name cannot hold dots, so LitEma saves `0.weight` as `0weight`."""
    return re.sub(r"[._]", "", name)
