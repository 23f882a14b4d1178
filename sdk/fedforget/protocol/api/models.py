"""Models, and what is recorded about them."""

import re
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from fedforget.protocol.api.common import Id, In, ModelName, Name, Out, Text
from fedforget.protocol.intervals import LONGEST_INTERVAL
from fedforget.protocol.spec import (
    BUILT_IN_ARCHITECTURES,
    BUILT_IN_TASKS,
    TORCHVISION_PREFIX,
    InputSpec,
    ModelSpec,
    Privacy,
    TensorSpec,
    Training,
    parameter_names,
)

MOST_TENSORS = 20_000
MOST_CLASSES = 100_000
CODE_NAME = r"[\w.]+:[\w.]+"

Logits = list[list[float]]
TensorPatterns = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=1000)
]
Examples = Annotated[dict[Name, Annotated[float, Field(ge=0, le=1e15)]], Field(max_length=100_000)]
PrivacySign = Literal[
    "no-updates", "identical-updates", "secure-aggregation", "differential-privacy"
]
CheckpointKind = Literal["registered", "round", "unlearned", "uploaded"]


def recipe_fault(spec: ModelSpec) -> str | None:
    """A part of a recipe that the task would ignore is refused."""
    training, weights = spec.training, spec.training.class_weights
    if spec.task in BUILT_IN_TASKS:
        if weights is not None and (len(weights) != spec.num_classes or not weights):
            return f"there are {len(weights)} class_weights for {spec.num_classes} classes"
        if training.dice_weight and spec.task != "segmentation":
            return "dice_weight is only for segmentation"
        if training.label_smoothing and spec.task == "regression":
            return "label_smoothing is not for regression"
    if weights and not (min(weights) >= 0 and max(weights) > 0):
        return "class_weights must not be negative, nor all 0"
    if training.augment and not re.fullmatch(CODE_NAME, training.augment):
        return "augment must be module:function"
    return None


class ModelIn(In):
    name: ModelName
    architecture: str = Field(max_length=200)
    input_shape: tuple[Annotated[int, Field(ge=1, le=2**20)], ...] = Field(
        min_length=1, max_length=5, description="Of one record."
    )
    input_dtype: Literal["float32", "int64"] = "float32"
    named_inputs: tuple[InputSpec, ...] = Field(
        (), max_length=32, description="If it takes keywords. The first is the one above."
    )
    task: str = Field("multiclass", max_length=200)
    classes: list[Name] = Field(
        [], max_length=MOST_CLASSES, description="Of each class, label or structure, in order."
    )
    outputs: int | None = Field(None, ge=1, description="Its columns, if not one a class.")
    privacy: Privacy | None = Field(None, description="Left out: nobody has said.")
    head: Name | None = Field(None, description="The classifier module; found if left out.")
    manifest: tuple[TensorSpec, ...] = Field(min_length=1, max_length=MOST_TENSORS)
    training: Training = Training()
    clean_start: bool = Field(False, description="The registered weights saw no client's data.")
    data_free: TensorPatterns = Field(
        [], description="Fixed tensors that owe nothing to any client, such as `positions.*`."
    )
    fingerprint: Logits | None = Field(
        None, description="The registered weights' logits on a fixed random input."
    )

    @field_validator("architecture")
    @classmethod
    def _known_form(cls, name: str) -> str:
        if name in BUILT_IN_ARCHITECTURES or re.fullmatch(
            rf"{TORCHVISION_PREFIX}\w+|{CODE_NAME}", name
        ):
            return name
        raise ValueError(
            f'"{name}" is not one of {", ".join(BUILT_IN_ARCHITECTURES)}, '
            f"{TORCHVISION_PREFIX}NAME, or module:factory"
        )

    @field_validator("task")
    @classmethod
    def _known_task(cls, name: str) -> str:
        if name in BUILT_IN_TASKS or re.fullmatch(CODE_NAME, name):
            return name
        raise ValueError(f'"{name}" is not one of {", ".join(BUILT_IN_TASKS)}, or module:Class')

    @field_validator("manifest")
    @classmethod
    def _consistent(cls, manifest: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        seen: dict[str, TensorSpec] = {}
        for spec in manifest:
            if spec.name in seen or not spec.name.isprintable() or min(spec.shape, default=0) < 0:
                raise ValueError(f"{spec.name!r} is listed twice, or has a bad name or shape")
            if (spec.kind == "counter") == ("float" in spec.dtype):
                raise ValueError(f"{spec.name}: counters, and only counters, are not floats")
            if spec.tied_to is not None:
                owner = seen.get(spec.tied_to)
                if (
                    owner is None
                    or owner.tied_to
                    or (owner.shape, owner.role) != (spec.shape, spec.role)
                ):
                    raise ValueError(f"{spec.name} must be tied to an earlier tensor like it")
            seen[spec.name] = spec
        if not parameter_names(manifest):
            raise ValueError("there is no parameter that is trained and shared")
        return manifest

    @model_validator(mode="after")
    def _fits_the_classes(self) -> Self:
        count = len(self.classes)
        if len(set(self.classes)) != count:
            raise ValueError("two classes have the same name")
        fewest = {"multiclass": 2, "binary": 2, "segmentation": 2, "multilabel": 1}.get(
            self.task, 0
        )
        most = 2 if self.task == "binary" else MOST_CLASSES if fewest else 0
        if not fewest <= count <= most:
            wanted = fewest if fewest == most else f"at least {fewest}"
            raise ValueError(f'task "{self.task}" takes {wanted} classes, not {count}')
        if not (count or self.outputs):
            raise ValueError(f'task "{self.task}" needs the number of outputs')
        if self.fingerprint is not None:
            width = count if self.spec.has_classes else len(next(iter(self.fingerprint), ()))
            if list(map(len, self.fingerprint)) != [width, width] or not width:
                raise ValueError(f"the fingerprint must be two rows of {width} logits, one a class")
        return self

    @model_validator(mode="after")
    def _fits_the_recipe(self) -> Self:
        if fault := recipe_fault(self.spec):
            raise ValueError(fault)
        return self

    @model_validator(mode="after")
    def _first_input_is_the_main_one(self) -> Self:
        names = [each.name for each in self.named_inputs]
        if len(set(names)) != len(names) or not all(map(str.isidentifier, names)):
            raise ValueError("each of named_inputs needs a keyword of its own")
        if any(min(each.shape, default=1) < 1 for each in self.named_inputs):
            raise ValueError("named_inputs has a size under 1")
        if names and self.named_inputs[0].shape != self.input_shape:
            raise ValueError("input_shape must be that of the first of named_inputs")
        return self

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(
            self.architecture,
            self.input_shape,
            len(self.classes),
            self.manifest,
            self.training,
            self.input_dtype,
            self.head,
            self.task,
            self.outputs,
            self.named_inputs,
        )


class ModelSummary(Out):
    name: str
    head_checkpoint_id: str | None
    created_at: datetime


class ScheduleIn(In):
    every_seconds: int | None = Field(
        ge=1, le=LONGEST_INTERVAL, description="Null: requests run as soon as they are filed."
    )


class Schedule(Out):
    every_seconds: int
    next_run_at: datetime = Field(description="Before its turn, if a deadline needs that.")
    waiting: int = Field(description="How many requests have gathered.")


class ModelOut(ModelSummary):
    spec: ModelSpec
    classes: list[str]
    clean_start: bool
    data_free: list[str]
    privacy: Privacy | None
    keep_deltas: bool
    run: str = Field(description="The training run of the latest round.")
    rounds: int
    storage_bytes: int
    erasures: list[str] = Field(description="The requests that have been promoted.")
    relearned: list[str] = Field(description="Those of them whose data shows in the head again.")
    excluded_clients: list[str]
    training_held: bool
    schedule: Schedule | None
    has_open_job: bool
    open_run: str | None = Field(description="The request that waits for the operator's pipeline.")


class DeclarationsIn(In):
    """What is left out stays as it is."""

    clean_start: bool | None = None
    data_free: TensorPatterns | None = None
    privacy: Privacy | None = Field(None, description="`{}` says that there is none.")
    training: Training | None = Field(None, description="The whole recipe, in place of the last.")


class RetentionIn(In):
    keep_deltas: bool = Field(description="False drops each raw delta once it is folded.")


class CheckpointOut(Out):
    id: str
    model: str = Field(validation_alias="model_name")
    kind: CheckpointKind
    parent_id: str | None
    sha256: str
    size: int
    forgets: list[str] = Field(description="The requests that were applied in its lineage.")
    purged: bool
    created_at: datetime

    model_config = ConfigDict(populate_by_name=True)


class ClientOut(Out):
    name: str
    pseudonym: str = Field(description="What the log and the reports call this client.")
    rounds: int
    examples: float = Field(description="As of its latest round.")
    forgotten: bool
    site: Literal["hosted", "remote"] | None
    agent_seen_at: datetime | None
    exclusions_acknowledged: bool


class UpdateOut(Out):
    client: str
    examples: float
    sha256: str | None = Field(description="Of the upload; null if it was left out.")


class RoundIn(In):
    base: Id | None = Field(None, description="The checkpoint it started from; default: the head.")
    run: Name | None = Field(None, description="Default: the run of the latest round.")
    clients: list[Name] | None = Field(
        None, description="Whose updates belong to it; default: all that were uploaded."
    )
    examples: Examples | None = Field(
        None, description="Who took part, and on how many records, where there are no updates."
    )
    lr: float | None = Field(None, gt=0, description="If not the registered learning rate.")
    privacy_sign: PrivacySign | None = Field(None, description="What the trainer saw of privacy.")


class RoundOut(Out):
    number: int
    run: str
    base_id: str
    result_id: str
    clients: list[str]
    lr: float | None
    set_aside: bool
    created_at: datetime


class DatasetOut(Out):
    records: int
    sha256: str


class ReadmissionIn(In):
    reason: Text
