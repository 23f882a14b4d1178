"""The networks that a worker will build: built-in ones, and factories that its owner listed."""

import math
import pkgutil
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from fedforget.errors import FedforgetError
from fedforget.protocol.spec import TORCHVISION_PREFIX

Shape = tuple[int, ...]


def cnn(input_shape: Shape, num_classes: int) -> nn.Module:
    """Two convolutions and two dense layers, as FedCARE uses on MNIST."""
    channels, height, width = input_shape
    return nn.Sequential(
        nn.Conv2d(channels, 16, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (height // 4) * (width // 4), 128),
        nn.ReLU(),
        nn.Linear(128, num_classes),
    )


def mlp(input_shape: Shape, num_classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 256),
        nn.ReLU(),
        nn.Linear(256, 128),
        nn.ReLU(),
        nn.Linear(128, num_classes),
    )


def _normalised_conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


def _pooled_head(features: int, num_classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, num_classes)]


def allcnn(input_shape: Shape, num_classes: int) -> nn.Module:
    """All-CNN-C (Springenberg et al.) with BatchNorm, as ConDa uses on MNIST."""
    layers: list[nn.Module] = []
    inputs = input_shape[0]
    for outputs, kernel, stride in [
        *[(96, 3, 1), (96, 3, 1), (96, 3, 2)],
        *[(192, 3, 1), (192, 3, 1), (192, 3, 2)],
        *[(192, 3, 1), (192, 1, 1)],
    ]:
        layers += [_normalised_conv(inputs, outputs, kernel, stride), nn.ReLU()]
        inputs = outputs
    return nn.Sequential(*layers, *_pooled_head(inputs, num_classes))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.body = nn.Sequential(
            _normalised_conv(inputs, outputs, stride=stride),
            nn.ReLU(),
            _normalised_conv(outputs, outputs),
        )
        self.shortcut = nn.Identity() if stride == 1 else _normalised_conv(inputs, outputs, 1, 2)

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.relu(self.body(inputs) + self.shortcut(inputs))


def _resnet(input_shape: Shape, num_classes: int, widths: list[int]) -> nn.Module:
    return nn.Sequential(
        _normalised_conv(input_shape[0], widths[0]),
        nn.ReLU(),
        *map(ResidualBlock, [widths[0], *widths], widths),
        *_pooled_head(widths[-1], num_classes),
    )


def resnet18_cifar(input_shape: Shape, num_classes: int) -> nn.Module:
    """ResNet-18 with a 3x3 stem and no first pooling, for small images."""
    return _resnet(input_shape, num_classes, [64, 64, 128, 128, 256, 256, 512, 512])


def resnet8(input_shape: Shape, num_classes: int) -> nn.Module:
    """Three narrow blocks: a BatchNorm network that trains on a CPU."""
    return _resnet(input_shape, num_classes, [16, 32, 64])


BUILT_IN: dict[str, Callable[[Shape, int], nn.Module]] = {
    "cnn": cnn,
    "allcnn": allcnn,
    "resnet18-cifar": resnet18_cifar,
    "resnet8": resnet8,
    "mlp": mlp,
}


def build(
    architecture: str, input_shape: Shape, num_classes: int, allowed: Collection[str] = ()
) -> nn.Module:
    """A freshly initialised network. A `module:factory` is imported only if it is `allowed`."""
    if architecture in BUILT_IN:
        return BUILT_IN[architecture](input_shape, num_classes)
    if architecture.startswith(TORCHVISION_PREFIX):
        return _torchvision(architecture.removeprefix(TORCHVISION_PREFIX), num_classes)
    module: nn.Module = resolve("Architecture", architecture, allowed)()
    return module


def resolve(kind: str, name: str, allowed: Collection[str]) -> Any:
    """The operator's own code, by its `module:name`, if this machine's owner has listed it."""
    if name not in allowed:
        raise FedforgetError(
            f'{kind} "{name}" is not built in, and is not listed in '
            "FEDFORGET_ARCHITECTURES where the model has to run. List it there and restart."
        )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FedforgetError(f'{kind} "{name}" cannot be loaded: {error}') from error


def _torchvision(name: str, num_classes: int) -> nn.Module:
    from torchvision import models

    if name not in models.list_models(models):
        raise FedforgetError(f'torchvision has no classifier named "{name}".')
    network: nn.Module = models.get_model(name, weights=None, num_classes=num_classes)
    return network
