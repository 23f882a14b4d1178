"""The federations that the benchmarks train."""

import math
from dataclasses import dataclass, replace

from fedforget.protocol.spec import Training

AUGMENT = "benchmarks.models:crop_and_flip"


@dataclass(frozen=True)
class Setting:
    source: str
    architecture: str
    clients: int
    concentration: float
    rounds: int
    training: Training
    most_records: int = 60_000
    clients_a_round: int | None = None  # default: all
    zoom: int = 1  # images are this many times larger on each side
    has_cosine_schedule: bool = False
    has_clean_start: bool = False
    joins_at: int = 0  # the round in which the poisoner first trains
    poisoned_share: float = 0.3
    trigger: str = "corner"
    has_canaries: bool = False
    task: str = "multiclass"

    def rate(self, number: int) -> float:
        share = (1 + math.cos(math.pi * number / self.rounds)) / 2
        return self.training.lr * (share if self.has_cosine_schedule else 1)


def _well_trained(source: str, model: str, *others: object, **more: object) -> Setting:
    return Setting(source, f"benchmarks.models:{model}", *others, has_cosine_schedule=True, **more)


SGD = Training(lr=0.2, momentum=0.9, weight_decay=5e-4, batch_size=128, augment=AUGMENT)
ADAMW = Training("adamw", 1e-3, weight_decay=0.01, augment=AUGMENT)
PRETRAINED = {"has_clean_start": True, "zoom": 2}
CIFAR = _well_trained("cifar10", "convnet", 8, 1.0, 40, SGD)
LARGE = Training(lr=0.02, momentum=0.9)
SMALL = Training(lr=0.03, momentum=0.9, batch_size=16)
SETTINGS = {
    "cifar": CIFAR,
    "cifar-long": _well_trained("cifar10", "narrow_convnet", 5, 1.0, 200, SGD, 15_000),
    "fine-tuned": _well_trained("cifar10", "tuned_resnet", 6, 1.0, 12, ADAMW, 6000, **PRETRAINED),
    "frozen": _well_trained(
        *("cifar10", "frozen_resnet", 6, 1.0, 12, Training("adamw", 1e-2, batch_size=128), 30_000),
        **PRETRAINED,
    ),
    "lora": _well_trained(
        *("fortunes", "AdaptedEncoder", 5, 1.0, 12, Training("adamw", 3e-3, batch_size=32)),
        has_clean_start=True,
        poisoned_share=0,
    ),
    "table": _well_trained(
        *("table", "risk_model", 8, 3.0, 40, Training("sgd", 0.6, 0.9, 1e-4, 128)),
        poisoned_share=0,
        task="binary",
    ),
    "fashion-batchnorm": _well_trained(
        "fashion-mnist", "grey_convnet", 7, 1.0, 20, replace(SGD, lr=0.1, augment=None), 14_000
    ),
    "resnet18": Setting("cifar10", "resnet18-cifar", 10, 0.1, 100, LARGE),
    # Small, and trained with no schedule or augmentation.
    "fashion": Setting("fashion-mnist", "cnn", 10, 0.1, 20, LARGE, 20_000),
    "fashion-mnist": Setting("fashion-mnist", "cnn", 10, 0.1, 20, LARGE),
    "digits": Setting("digits", "cnn", 6, 0.5, 30, SMALL),
    "digits-batchnorm": Setting("digits", "resnet8", 6, 0.5, 20, SMALL),
    "breast-cancer": Setting("breast-cancer", "mlp", 4, 2.0, 30, SMALL),
}
for name in ("cifar", "fashion-batchnorm", "digits"):
    usual = SETTINGS[name]
    SETTINGS[f"{name}-late"] = replace(usual, has_clean_start=True, joins_at=usual.rounds * 4 // 5)
    SETTINGS[f"{name}-stripes"] = replace(usual, trigger="stripes")
    SETTINGS[f"{name}-centre"] = replace(usual, trigger="centre")
    SETTINGS[f"{name}-clean"] = replace(usual, poisoned_share=0)
    SETTINGS[f"{name}-canaries"] = replace(usual, poisoned_share=0, has_canaries=True)
SETTINGS["table-long"] = replace(SETTINGS["table"], rounds=200)
