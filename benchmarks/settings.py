"""The federations that the benchmarks train."""

from dataclasses import dataclass

from fedforget.protocol.spec import Training

IID = 1e6  # a Dirichlet concentration at which each record goes to any client alike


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
    shrink: int = 1  # images are this many times smaller on each side


LARGE = Training(lr=0.02, momentum=0.9)
SMALL = Training(lr=0.03, momentum=0.9, batch_size=16)
SETTINGS = {
    # For the methods.
    "fashion": Setting("fashion-mnist", "cnn", 10, 0.1, 20, LARGE, 20_000),
    "fashion-iid": Setting("fashion-mnist", "cnn", 10, IID, 20, LARGE, 20_000),
    "fashion-partial": Setting("fashion-mnist", "cnn", 20, 0.5, 20, LARGE, 40_000, 10),
    "fashion-long": Setting("fashion-mnist", "cnn", 10, 0.1, 100, LARGE, 12_000),
    "cifar": Setting("cifar10", "resnet8", 10, 0.3, 20, LARGE, 12_000, shrink=2),
    "cifar-iid": Setting("cifar10", "resnet8", 10, IID, 20, LARGE, 12_000, shrink=2),
    "cifar-long": Setting("cifar10", "resnet8", 10, 0.3, 100, LARGE, 8000, shrink=2),
    "resnet18": Setting("cifar10", "resnet18-cifar", 10, 0.1, 100, LARGE),
    "breast-cancer": Setting("breast-cancer", "mlp", 4, 2.0, 30, SMALL),
    # For the audit, with breast-cancer.
    "fashion-mnist": Setting("fashion-mnist", "cnn", 10, 0.1, 20, LARGE),
    "cifar10": Setting("cifar10", "cnn", 8, 0.5, 20, LARGE, 20_000),
    "digits": Setting("digits", "cnn", 6, 0.5, 30, SMALL),
    "digits-batchnorm": Setting("digits", "resnet8", 6, 0.5, 20, SMALL),
}
PRESETS = {
    "cpu": [
        *["fashion/poisoned-client", "fashion/clean-client"],
        *["fashion/poisoned-records", "fashion/class"],
        "fashion-iid/three-clients",
        *["fashion-partial/poisoned-client", "fashion-partial/five-requests"],
        *["cifar/poisoned-client", "cifar-iid/clean-records"],
        "breast-cancer/poisoned-client",
        *["fashion-long/poisoned-client", "cifar-long/poisoned-client"],
    ],
    "gpu": ["resnet18/poisoned-client", "resnet18/clean-records", "resnet18/class"],
}
