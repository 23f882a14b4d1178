"""What a model is: its code, its tensors and how it is trained."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from fedforget.protocol.fields import Strict, setting

BUILT_IN_ARCHITECTURES = ("cnn", "allcnn", "resnet18-cifar", "resnet8", "mlp")
TORCHVISION_PREFIX = "torchvision/"
BUILT_IN_TASKS = ("multiclass", "binary", "multilabel", "regression", "segmentation", "causal-lm")
TASKS_WITH_CLASSES = ("multiclass", "binary")

Dtype = Literal[
    "float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
]


@dataclass(frozen=True)
class TensorSpec(Strict):
    name: str
    shape: tuple[int, ...]
    dtype: Dtype
    kind: Literal["parameter", "buffer", "counter"]
    tied_to: str | None = setting(None, "An earlier tensor that this is another name for.")
    role: Literal["trained", "frozen", "personal"] = setting(
        "trained", "A frozen tensor never changes, and a personal one stays at each site."
    )
    crc32: int | None = setting(None, "Of a frozen tensor's bytes, so that it need not be sent.")


@dataclass(frozen=True)
class InputSpec(Strict):
    """One keyword of a model that takes several tensors. The shape is that of one record."""

    name: str
    shape: tuple[int, ...]
    dtype: Literal["float32", "int64", "bool"]


Manifest = tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Training(Strict):
    """How a client trains in one round."""

    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = setting(0.01, "Learning rate.", gt=0)
    momentum: float = setting(0.0, "For SGD.", ge=0, lt=1)
    weight_decay: float = setting(0.0, "As the torch optimizer takes it.", ge=0)
    batch_size: int = setting(64, "Records in a step.", ge=2)
    local_epochs: int = setting(1, "Passes over a client's records in a round.", ge=1, le=1000)
    class_weights: tuple[float, ...] | None = setting(
        None, "One a class. For multilabel, the weight of each label's positives."
    )
    label_smoothing: float = setting(0.0, "As torch's cross-entropy takes it.", ge=0, lt=1)
    dice_weight: float = setting(0.0, "Segmentation: the weight of a soft Dice loss.", ge=0)
    clip_norm: float | None = setting(None, "The largest norm of a step's gradient.", gt=0)
    proximal_mu: float = setting(0.0, "FedProx's term is half this times the squared move.", ge=0)
    augment: str | None = setting(None, "module:function, from and to a batch's (inputs, labels).")


@dataclass(frozen=True)
class Privacy(Strict):
    """How training protects its clients. With either, only the operator's pipeline may train."""

    secure_aggregation: bool = False
    differential_privacy: bool = False

    def __bool__(self) -> bool:
        return self.secure_aggregation or self.differential_privacy


@dataclass(frozen=True)
class ModelSpec(Strict):
    """All that a worker or a site needs to build and train a model."""

    architecture: str
    input_shape: tuple[int, ...]
    num_classes: int
    manifest: Manifest
    training: Training = Training()
    input_dtype: Literal["float32", "int64"] = "float32"
    head: str | None = None
    task: str = "multiclass"
    outputs: int | None = None  # the model's columns, where they are not one a class
    named_inputs: tuple[InputSpec, ...] = ()  # the first has `input_shape` and `input_dtype`

    @property
    def exchanged(self) -> Manifest:
        """The tensors that rounds change, and that stored checkpoints and deltas hold."""
        return tuple(spec for spec in self.manifest if spec.role == "trained")

    @property
    def stored_once(self) -> Manifest:
        return tuple(spec for spec in self.manifest if spec.role != "trained")

    @property
    def has_personal_tensors(self) -> bool:
        return any(spec.role == "personal" for spec in self.manifest)

    @property
    def has_frozen_parameters(self) -> bool:
        return any((spec.kind, spec.role) == ("parameter", "frozen") for spec in self.manifest)

    @property
    def has_classes(self) -> bool:
        """Whether each record is of one class."""
        return self.task in TASKS_WITH_CLASSES

    @property
    def has_many_labels(self) -> bool:
        """Whether a record has one for each pixel or token."""
        return self.task in {"segmentation", "causal-lm"}

    @property
    def record_classes(self) -> int:
        """Where a task has no classes, all records count as one."""
        return self.num_classes if self.has_classes else 1


def parameter_names(manifest: Manifest) -> list[str]:
    """The trained tensors, each once however many names it has."""
    return [
        spec.name
        for spec in manifest
        if (spec.kind, spec.role, spec.tied_to) == ("parameter", "trained", None)
    ]


def mismatch(manifest: Manifest, shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Why tensors with these shapes are not this model's, if they are not."""
    expected = {spec.name: spec for spec in manifest}
    # safetensors' own `save_model` keeps any one name of a tied tensor.
    present = {expected[name].tied_to or name for name in shapes if name in expected}
    missing = [name for name, spec in expected.items() if (spec.tied_to or name) not in present]
    extra = [name for name in shapes if name not in expected]
    faults = []
    if missing:
        faults.append(f"tensors are missing: {listed(missing)}")
    if extra:
        faults.append(f"tensors are not in the registered model: {listed(extra)}")
    if faults:
        return "; ".join(faults)
    for name, shape in shapes.items():
        if tuple(shape) != expected[name].shape:
            return (
                f"{name} has shape {list(shape)}, "
                f"but the model was registered with {list(expected[name].shape)}"
            )
    return None


def listed(names: Sequence[object], most: int = 10) -> str:
    """Names for a message, cut short when there are many."""
    shown = ", ".join(f'"{name}"' for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def undeclared(names: Iterable[str], data_free: Sequence[str]) -> list[str]:
    """Those of these tensors that no pattern of a `data_free` declaration covers."""
    return sorted(n for n in names if not any(fnmatchcase(n, pattern) for pattern in data_free))
