"""Training the head alone, on a frozen backbone."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedforget.ml.models.network import TRAINING_PASSES, Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.training import descend, epochs, make_optimizer
from fedforget.ml.models.weights import Weights
from fedforget.protocol.spec import Training

RECORDS_PER_CLASS = 100  # a head needs few; computing their features is most of the cost


class HeadTrainer:
    """Computes the features once. They stay in memory, and never leave the site."""

    def __init__(self, network: Network, backbone: Weights, retained: Records, key: object) -> None:
        self.network, self.backbone, self.key = network, backbone, key
        self.records = retained.sample(RECORDS_PER_CLASS * network.spec.num_classes, seeded(0))
        if network.head_gives_logits:
            features = network.features(backbone, self.records)[0]
            self.records = Records.of(features, self.records.labels)

    def train(self, head: Mapping[str, Tensor], training: Training, seed: int) -> Weights:
        network = self.network
        module = network.load({**self.backbone, **head})  # in eval mode: BatchNorm stays as it is
        trained = {name: module.get_parameter(name) for name in head}
        size = sum(parameter.numel() for parameter in trained.values())

        def from_features(features: Tensor) -> Tensor:
            network.flops += TRAINING_PASSES * 2 * size * len(features)
            logits: Tensor = network.head(features)
            return logits

        forward = from_features if network.head_gives_logits else network.forward
        with network.training_only(trained.values()):
            optimizer = make_optimizer(trained.values(), training)
            descend(forward, optimizer, epochs(self.records, training, seed), network.most_at_once)
        return {
            name: parameter.detach().clone(memory_format=torch.contiguous_format)
            for name, parameter in trained.items()
        }
