"""The forms in which people have their inputs and labels, and the one form that is trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedforget.errors import FedforgetError
from fedforget.protocol.spec import InputSpec, ModelSpec, listed

Array = NDArray[Any]

IGNORED = -100  # a pixel or a token that counts for nothing, as torch and Hugging Face mark it
VOID_PIXEL = 255  # as segmentation masks mark it
NAMED_INPUT = "inputs/"  # in a file, before each keyword


class RecordsError(FedforgetError):
    """Records that do not fit the model."""


def inputs_of(spec: ModelSpec) -> dict[str, InputSpec]:
    """By their names in a file."""
    single = InputSpec("", spec.input_shape, spec.input_dtype)
    return {NAMED_INPUT + each.name: each for each in spec.named_inputs} or {"inputs": single}


def check_inputs(spec: ModelSpec, found: Mapping[str, tuple[Sequence[int], str]]) -> None:
    """`found` has the shape of one record and the type, by each input's name in a file."""
    wanted = inputs_of(spec)
    if found.keys() != wanted.keys():
        raise RecordsError(f"the model takes {listed(list(wanted))}, not {listed(list(found))}")
    for name, (shape, dtype) in found.items():
        expected = wanted[name]
        is_mask = "mask" in expected.name
        has_free_size = is_mask or expected.dtype != "float32" or spec.task == "segmentation"
        is_a_sequence = has_free_size and (spec.named_inputs or not spec.has_classes)
        fixed = int(expected.dtype == "float32" and not is_mask) if is_a_sequence else len(shape)
        if len(shape) != len(expected.shape) or tuple(shape[:fixed]) != expected.shape[:fixed]:
            raise RecordsError(
                f"{name} has records of shape {list(shape)}, but the model takes records "
                f"of shape {list(expected.shape)}"
            )
        if ("float" in dtype) != ("float" in expected.dtype) and not is_mask:
            raise RecordsError(
                f"{name} has type {dtype}, but the model takes {expected.dtype}; "
                "send them scaled as in training"
            )


def for_fingerprints(columns: Sequence[Array]) -> Array:
    """A batch's inputs as one array, with a row for each record."""
    if len(columns) == 1:
        return columns[0]
    return np.hstack([column.reshape(len(column), -1).astype(np.float32) for column in columns])


def tidy_labels(spec: ModelSpec, labels: Array, input_shape: Sequence[int]) -> Array:
    """A batch's labels as its task takes them. `input_shape` is that of one of its records."""
    if labels.ndim == 0:
        raise RecordsError("labels is one number; give a label for each record")
    if "float" in labels.dtype.name:
        labels = labels.astype(np.float32, copy=False)
    match spec.task:
        case "multiclass" | "binary":
            return _indices(_one_class_each(labels, spec.num_classes), spec.num_classes)
        case "multilabel":
            table = _table(labels, spec.num_classes)
            if table.min() < 0 or table.max() > 1:
                raise RecordsError("labels must be a row of 0s and 1s for each record")
            return table
        case "regression":
            return _table(labels, spec.outputs or 1)
        case "segmentation":
            return _masks(labels, spec.num_classes, tuple(input_shape[1:]))
        case "causal-lm":
            if labels.shape[1:] != tuple(input_shape):
                raise RecordsError(
                    f"labels has records of shape {list(labels.shape[1:])}, "
                    f"and the tokens have {list(input_shape)}"
                )
            return _indices(labels, spec.outputs or 0, may_ignore=True)
    return labels


def _one_class_each(labels: Array, classes: int) -> Array:
    table = labels.reshape(len(labels), -1)
    if table.shape[1] == 1:
        return table[:, 0]
    if table.shape[1] != classes:
        raise RecordsError(
            f"labels has shape {list(labels.shape)}; give one class index a record, "
            f"or a one-hot row of {classes}"
        )
    if not _is_one_hot(table):
        raise RecordsError(
            "labels has rows that are not one-hot. If a record can have several labels, "
            'register the model with task="multilabel"'
        )
    return np.asarray(table.argmax(1))


def _is_one_hot(labels: Array) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def _table(labels: Array, columns: int) -> Array:
    if labels.size != len(labels) * columns:
        raise RecordsError(
            f"labels has shape {list(labels.shape)}, but the model has {columns} output(s)"
        )
    return labels.reshape(len(labels), columns).astype(np.float32, copy=False)


def _masks(labels: Array, classes: int, size: tuple[int, ...]) -> Array:
    if labels.shape[1:] == (1, *size):
        labels = labels[:, 0]
    elif labels.shape[1:] == (classes, *size) and _is_one_hot(labels):
        labels = labels.argmax(1)
    if labels.shape[1:] != size:
        raise RecordsError(
            f"labels has records of shape {list(labels.shape[1:])}; give a class for each "
            f"of the {list(size)} places in the input, as an index or one-hot"
        )
    if classes <= VOID_PIXEL and (is_void := labels == VOID_PIXEL).any():
        if classes == 2 and not (labels == 1).any():
            raise RecordsError(
                "a mask holds 0 and 255. If 255 is the structure, divide by 255; "
                f"if it marks pixels to ignore, use {IGNORED}"
            )
        labels = np.where(is_void, np.int16(IGNORED), labels)
    return _indices(labels, classes, may_ignore=True)


def _indices(labels: Array, classes: int, *, may_ignore: bool = False) -> Array:
    indices = labels.astype(np.int64, copy=False)
    is_stray = (indices != labels) | (indices < 0) | (indices >= classes)
    if may_ignore:
        is_stray &= labels != IGNORED
    if is_stray.any():
        strays = listed(np.unique(labels[is_stray]).tolist())
        raise RecordsError(f"labels holds {strays}, but the classes are 0 to {classes - 1}")
    return indices
