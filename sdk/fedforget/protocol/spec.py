"""What a model is: its code, its tensors and how it is trained."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from fedforget.protocol.fields import Strict, setting

BUILT_IN_ARCHITECTURES = ("cnn", "allcnn", "resnet18-cifar", "resnet8", "mlp")
TORCHVISION_PREFIX = "torchvision/"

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


def parameter_names(manifest: Manifest) -> list[str]:
    """The trained tensors, each once however many names it has."""
    return [spec.name for spec in manifest if spec.kind == "parameter" and spec.tied_to is None]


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
