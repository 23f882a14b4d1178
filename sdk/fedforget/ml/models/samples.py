"""Made-up inputs, on which a model's code can be run without anyone's data."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedforget.ml.models.weights import tensors_of
from fedforget.ml.tasks.base import Batch
from fedforget.protocol.spec import InputSpec

MOST_FINGERPRINTED = 256  # values of each record, where there are more than one a class


def sample_inputs(inputs: Sequence[InputSpec]) -> Batch:
    """Two records. NumPy promises that `RandomState` never changes its stream."""
    made = {}
    for each in inputs:
        values = torch.from_numpy(np.random.RandomState(0).standard_normal((2, *each.shape)))
        if "mask" in each.name:  # a row that is masked throughout would give NaN
            values = torch.ones_like(values)
        is_float = each.dtype == "float32"
        made[each.name] = (
            values.float() if is_float else (values > 0).to(getattr(torch, each.dtype))
        )
    return made.get("", made)


def call(module: nn.Module, inputs: Batch) -> object:
    return module(inputs) if isinstance(inputs, Tensor) else module(**inputs)


def fingerprint_of(outputs: Tensor, *, has_classes: bool) -> Tensor:
    rows = outputs.reshape(len(outputs), -1)
    return rows if has_classes else rows[:, :: rows.shape[1] // MOST_FINGERPRINTED + 1]


def has_lazy_tensors(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, tensors_of(module).values()))


def is_unsettled(tensor: Tensor) -> bool:
    """A quantisation observer's range is empty or infinite until it has seen an input."""
    return tensor.numel() == 0 or (tensor.is_floating_point() and not tensor.isfinite().all())
