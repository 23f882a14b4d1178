"""Adding canaries to a site's own data set, in the form that its records have."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset

from fedforget.errors import FedforgetError
from fedforget.ml.models.canaries import COPIES
from fedforget.ml.models.records import Records, each_input


class Canaries(Dataset[Any]):
    """Shaped as `like`, a record of the site. `columns` are a dictionary's input and label."""

    def __init__(self, records: Records, like: Any, columns: Sequence[str] | None) -> None:
        self._inputs, self._labels = records.read()
        self._like, self._columns = like, columns
        self[0]  # a form that cannot be matched is refused now, and not in the midst of training

    def __len__(self) -> int:
        return COPIES * len(self._labels)

    def __getitem__(self, index: int) -> Any:
        like, row = self._like, index // COPIES
        inputs, label = each_input(self._inputs, lambda column: column[row]), self._labels[row]
        if isinstance(like, Sequence) and len(like) == 2:
            return _shaped_as(like[0], inputs), _shaped_as(like[1], label)
        if isinstance(like, Mapping) and self._columns:
            return {
                **like,
                **_shaped_as(like, dict(zip(self._columns, (inputs, label), strict=True))),
            }
        if isinstance(like, Mapping) and isinstance(inputs, dict):
            labels = {name: label for name in ("label", "labels") if name in like}
            return {**like, **_shaped_as(like, inputs | labels)}
        raise FedforgetError(_refusal(like))


def _shaped_as(like: Any, made_up: Any) -> Any:
    if isinstance(made_up, dict):
        return {name: _shaped_as(like[name], value) for name, value in made_up.items()}
    if isinstance(like, int | float):
        return type(like)(made_up)
    if isinstance(like, Tensor) and like.numel() == made_up.numel():
        return made_up.to(like).view_as(like)
    raise FedforgetError(_refusal(like))


def _refusal(like: Any) -> str:
    return (
        "Canaries need records that are tensors of the registered shape, with a tensor or a number "
        f"as the label, and this data set gives a {type(like).__name__} that is not."
    )


def with_canaries(
    dataset: Dataset[Any], records: Records | None, columns: Sequence[str] | None
) -> Dataset[Any]:
    if records is None:
        raise FedforgetError(
            "Canaries need a multiclass, binary, multilabel or causal-lm model, or a task of your "
            "own that has `random_labels`, and inputs that are floats or tokens of text."
        )
    return ConcatDataset([dataset, Canaries(records, dataset[0], columns)])
