"""Models, and what is recorded about them."""

import re
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from fedforget.protocol.api.common import Id, In, ModelName, Name, Out, Text
from fedforget.protocol.spec import (
    BUILT_IN_ARCHITECTURES,
    TORCHVISION_PREFIX,
    ModelSpec,
    TensorSpec,
    Training,
    parameter_names,
)

MOST_TENSORS = 20_000
MOST_CLASSES = 100_000

Logits = list[list[float]]
TensorPatterns = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=1000)
]
CheckpointKind = Literal["registered", "round", "unlearned", "uploaded"]


class ModelIn(In):
    name: ModelName
    architecture: str = Field(max_length=200)
    input_shape: tuple[Annotated[int, Field(ge=1, le=2**20)], ...] = Field(
        min_length=1, max_length=5, description="Of one record."
    )
    input_dtype: Literal["float32", "int64"] = "float32"
    classes: list[Name] = Field(
        min_length=2, max_length=MOST_CLASSES, description="A name for each output, in order."
    )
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
            rf"{TORCHVISION_PREFIX}\w+|[\w.]+:[\w.]+", name
        ):
            return name
        raise ValueError(
            f'"{name}" is not one of {", ".join(BUILT_IN_ARCHITECTURES)}, '
            f"{TORCHVISION_PREFIX}NAME, or module:factory"
        )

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
                if owner is None or owner.tied_to or owner.shape != spec.shape:
                    raise ValueError(f"{spec.name} must be tied to an earlier tensor of its shape")
            seen[spec.name] = spec
        if not parameter_names(manifest):
            raise ValueError("there is no parameter")
        return manifest

    @model_validator(mode="after")
    def _fits_the_classes(self) -> Self:
        count = len(self.classes)
        if len(set(self.classes)) != count:
            raise ValueError("two classes have the same name")
        if self.fingerprint is not None and list(map(len, self.fingerprint)) != [count, count]:
            raise ValueError(f"the fingerprint must be two rows of {count} logits, one a class")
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
        )


class ModelSummary(Out):
    name: str
    head_checkpoint_id: str | None
    created_at: datetime


class ModelOut(ModelSummary):
    spec: ModelSpec
    classes: list[str]
    clean_start: bool
    data_free: list[str]
    keep_deltas: bool
    run: str = Field(description="The training run of the latest round.")
    rounds: int
    storage_bytes: int
    erasures: list[str] = Field(description="The requests that have been promoted.")
    relearned: list[str] = Field(description="Those of them whose data shows in the head again.")
    excluded_clients: list[str]
    training_held: bool
    has_open_job: bool


class DeclarationsIn(In):
    """What is left out stays as it is."""

    clean_start: bool | None = None
    data_free: TensorPatterns | None = None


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
    lr: float | None = Field(None, gt=0, description="If not the registered learning rate.")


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
