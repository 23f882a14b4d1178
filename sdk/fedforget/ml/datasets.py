"""Public data sets, standardised, for the demo and the benchmarks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sklearn import datasets as bundled
from torch import Tensor

from fedforget.errors import FedforgetError
from fedforget.ml.models.records import Records, seeded

DOWNLOADED = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "svhn": "SVHN",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
NAMES = ("digits", "breast-cancer", *DOWNLOADED)
FOLDER_IMAGE_SIDE = 32
TEST_SHARE = 0.3

Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Dataset:
    train: Records
    test: Records
    classes: list[str]


def load(name: str, data_dir: Path) -> Dataset:
    """One of `NAMES`, or the path of a folder with a sub-folder of images for each class."""
    if name == "digits":
        digits = bundled.load_digits()
        return _split(_tensors(digits.images[:, None], digits.target), digits.target_names)
    if name == "breast-cancer":
        table = bundled.load_breast_cancer()
        return _split(_tensors(table.data, table.target), table.target_names)
    if name in DOWNLOADED:
        train, classes = _download(name, data_dir, train=True)
        return _standardised(train, _download(name, data_dir, train=False)[0], classes)
    folder = Path(name)
    if (folder / "train").is_dir() and (folder / "test").is_dir():
        train, classes = _read_images(folder / "train")
        test, test_classes = _read_images(folder / "test")
        if classes != test_classes:
            raise FedforgetError(f"{folder}: train/ and test/ must hold the same class folders.")
        return _standardised(train, test, classes)
    if folder.is_dir():
        return _split(*_read_images(folder))
    raise FedforgetError(f'"{name}" is neither a folder nor one of {", ".join(NAMES)}.')


def _tensors(inputs: Any, labels: Any) -> Labelled:
    return torch.as_tensor(inputs).float(), torch.as_tensor(labels).long()


def _download(name: str, data_dir: Path, *, train: bool) -> tuple[Labelled, list[str]]:
    from torchvision import datasets

    split = {"split": "train" if train else "test"} if name == "svhn" else {"train": train}
    try:
        source = getattr(datasets, DOWNLOADED[name])(data_dir, download=True, **split)
    except (OSError, RuntimeError) as error:
        raise FedforgetError(
            f"{name} is not in {data_dir} and did not download: {error}"
        ) from error
    if name == "svhn":
        return _tensors(source.data, source.labels), [str(digit) for digit in range(10)]
    images, labels = _tensors(source.data, source.targets)
    channels_first = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
    return (channels_first, labels), source.classes


def _read_images(folder: Path) -> tuple[Labelled, list[str]]:
    from torchvision import datasets, transforms

    resize = transforms.Resize((FOLDER_IMAGE_SIDE, FOLDER_IMAGE_SIDE))
    try:
        source = datasets.ImageFolder(
            folder, transforms.Compose([resize, transforms.PILToTensor()])
        )
        images = torch.stack([image for image, _ in source])
    except OSError as error:
        raise FedforgetError(f"{folder} needs a folder of images a class: {error}") from error
    return _tensors(images, source.targets), source.classes


def _split(data: Labelled, classes: Any) -> Dataset:
    inputs, labels = data
    order = torch.randperm(len(labels), generator=seeded(0))
    test, train = order.tensor_split([round(TEST_SHARE * len(order))])
    return _standardised((inputs[train], labels[train]), (inputs[test], labels[test]), classes)


def _standardised(train: Labelled, test: Labelled, classes: Any) -> Dataset:
    """By channel for images, by feature for vectors."""
    over = (0, 2, 3) if train[0].ndim == 4 else (0,)
    deviation, mean = torch.std_mean(train[0], over, keepdim=True)
    train_records, test_records = (
        Records.of((inputs - mean).div_(deviation.clamp(min=1e-6)), labels)
        for inputs, labels in (train, test)
    )
    return Dataset(train_records, test_records, [str(name) for name in classes])
