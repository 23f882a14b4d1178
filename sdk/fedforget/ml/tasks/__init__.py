"""What training means for a model: its loss, and the measures of its quality."""

from collections.abc import Collection

from fedforget.errors import FedforgetError
from fedforget.ml import architectures
from fedforget.ml.tasks.base import Task
from fedforget.ml.tasks.classification import Binary, Multiclass
from fedforget.ml.tasks.language import CausalLanguageModel
from fedforget.ml.tasks.multilabel import Multilabel
from fedforget.ml.tasks.regression import Regression
from fedforget.ml.tasks.segmentation import Segmentation
from fedforget.protocol.spec import BUILT_IN_TASKS, ModelSpec

BUILT_IN: dict[str, type[Task]] = {
    "multiclass": Multiclass,
    "binary": Binary,
    "multilabel": Multilabel,
    "regression": Regression,
    "segmentation": Segmentation,
    "causal-lm": CausalLanguageModel,
}


def task_type(name: str, allowed: Collection[str]) -> type[Task]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        raise FedforgetError(
            f'Task "{name}" is not one of {", ".join(BUILT_IN_TASKS)}, or module:Class.'
        )
    found = architectures.resolve("Task", name, allowed)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise FedforgetError(f'Task "{name}" is not a subclass of fedforget.Task.')
    if issubclass(found, Multiclass | Multilabel | Segmentation):
        raise FedforgetError(f'Task "{name}" must derive from fedforget.Task itself.')
    return found


def task_for(spec: ModelSpec, allowed: Collection[str]) -> Task:
    return task_type(spec.task, allowed)(spec)
