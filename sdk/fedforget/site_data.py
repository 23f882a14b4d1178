"""A site's records, from a data set in whatever form its training uses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from fedforget.client.tensors import LABEL_KEYS, inputs_and_labels
from fedforget.errors import FedforgetError
from fedforget.ml.models.records import InMemory, Records, tidy_batch
from fedforget.ml.tasks.base import Batch
from fedforget.protocol.marks import FIRST_ROWS
from fedforget.protocol.records import RecordsError
from fedforget.protocol.spec import ModelSpec, listed

Collate = Callable[[list[Any]], Any]

READ_AT_ONCE = 64
MASK_KEYS = ("mask", "masks", "annotation")


class DatasetSource:
    """Reads records as they are needed, so a data set need not fit in memory."""

    def __init__(self, spec: ModelSpec, rows: Sequence[Any], collate: Collate | None) -> None:
        self._spec, self._rows, self._collate = spec, rows, collate
        self.most_in_a_fingerprint_batch = 1 if collate else FIRST_ROWS

    def read(self, rows: Tensor) -> tuple[Batch, Tensor]:
        items = [self._rows[row] for row in rows.tolist()]
        batch = self._collate(items) if self._collate else self._stacked(items)
        try:
            return tidy_batch(self._spec, *inputs_and_labels(self._spec, *self._split(batch)))
        except RecordsError as error:
            raise FedforgetError(f"The site's records do not fit the model: {error}.") from error

    def _stacked(self, items: list[Any]) -> Any:
        try:
            return default_collate([self._in_tensors(*self._split(item)) for item in items])
        except (RuntimeError, TypeError, ValueError) as error:
            raise FedforgetError(
                "The site's records cannot be stacked into a batch, perhaps as their sizes differ. "
                "Give the agent the `collate` function that training uses."
            ) from error

    def _in_tensors(self, inputs: Any, labels: Any) -> tuple[Any, ...]:
        if isinstance(inputs, Mapping):
            inputs = {name: _tensor_of(value) for name, value in inputs.items()}
        else:
            inputs = _tensor_of(inputs)
        if labels is None:
            return (inputs,)
        return inputs, torch.as_tensor(np.array(labels) if _is_an_image(labels) else labels)

    def _split(self, item: Any) -> tuple[Any, Any]:
        """A record's or a batch's inputs and labels. Other fields, such as ids, are left out."""
        if isinstance(item, tuple | list) and len(item) > 1 and not np.isscalar(item[0]):
            return item[0], item[1]
        if isinstance(item, tuple | list) and len(item) == 1:
            item = item[0]
        if not isinstance(item, Mapping):
            return item, None
        keys = LABEL_KEYS + MASK_KEYS * (self._spec.task == "segmentation")
        label = next((key for key in keys if key in item), None)
        labels = item[label] if label else None
        if wanted := [each.name for each in self._spec.named_inputs]:
            return {name: item[name] for name in wanted if name in item}, labels
        arrays = [key for key in item if key != label and _is_an_array(item[key])]
        if len(arrays) > 1:  # a batch's ids are an array too, but of one value a record
            arrays = [key for key in arrays if np.ndim(item[key]) > 1] or arrays
        if len(arrays) != 1:
            raise FedforgetError(
                f"A record has the fields {listed(list(item))}, and the model takes one of them. "
                "Give the agent a `collate` function that returns (inputs, labels)."
            )
        return item[arrays[0]], labels


def _is_an_image(value: Any) -> bool:
    return hasattr(value, "getbands")


def _is_an_array(value: Any) -> bool:
    is_a_list = isinstance(value, list) and not any(isinstance(each, str) for each in value[:1])
    return _is_an_image(value) or is_a_list or getattr(value, "ndim", 0) > 0


def _tensor_of(value: Any) -> Tensor:
    """An image becomes what torchvision's `ToTensor` makes of it."""
    if not _is_an_image(value):
        return torch.as_tensor(value)
    pixels = torch.from_numpy(np.atleast_3d(np.array(value))).permute(2, 0, 1)
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()


def records_of(spec: ModelSpec, dataset: Any, collate: Collate | None) -> Records:
    """Every record is read once now, so that a fault shows before a request comes."""
    if isinstance(dataset, Records):
        return _in_memory(spec, dataset)
    # A stream is held in memory: records have to be found again by their place.
    is_a_stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
    items = list(dataset) if is_a_stream else dataset
    if not len(items):
        raise FedforgetError("The site's data set has no record.")
    source, rows = DatasetSource(spec, items, collate), torch.arange(len(items))
    classes = [
        labels if spec.has_classes else torch.zeros(len(labels), dtype=torch.long)
        for _, labels in map(source.read, rows.split(READ_AT_ONCE))
    ]
    return Records(source, rows, torch.cat(classes))


def _in_memory(spec: ModelSpec, given: Records) -> Records:
    source = given.source
    is_whole = isinstance(source, InMemory) and given.rows.equal(torch.arange(len(source.labels)))
    batch = (
        (source.inputs, source.labels)
        if isinstance(source, InMemory) and is_whole
        else given.read()
    )
    try:
        return Records.for_model(spec, *inputs_and_labels(spec, *batch))
    except RecordsError as error:
        raise FedforgetError(f"The site's records do not fit the model: {error}.") from error
