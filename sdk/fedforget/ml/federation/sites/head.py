"""Training the head alone, on a frozen backbone."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from fedforget.ml.models.devices import global_seed
from fedforget.ml.models.network import TRAINING_PASSES, Network
from fedforget.ml.models.records import Records
from fedforget.ml.models.training import descend, epochs, recipe_loss
from fedforget.ml.models.weights import Weights, copies_of

RECORDS_PER_CLASS = 100  # a head needs few; computing their features is most of the cost


class HeadTrainer:
    """Computes the features once. They stay in memory, and never leave the site."""

    def __init__(self, network: Network, backbone: Weights, records: Records, key: object) -> None:
        self.network, self.backbone, self.records, self.key = network, backbone, records, key
        if network.head.gives_logits:
            self.records = Records.of(network.features(backbone, records)[0], records.labels)

    def train(self, head: Mapping[str, Tensor], seed: int, lr: float | None) -> Weights:
        network, registered = self.network, self.network.spec.training
        training = replace(registered, lr=lr or registered.lr)
        module = network.load({**self.backbone, **head})  # in eval mode: BatchNorm stays as it is
        trained = {name: module.get_parameter(name) for name in head}
        size = sum(parameter.numel() for parameter in trained.values())

        def from_features(batch: Records) -> Tensor:
            network.flops += TRAINING_PASSES * 2 * size * len(batch)
            logits = network.task.outputs(network.head.module(batch.inputs))
            return network.task.training_loss(logits, batch.labels.to(logits.device))

        loss_of = from_features if network.head.gives_logits else partial(recipe_loss, network)
        batches = epochs(self.records, training, seed)
        with network.training_only(trained.values()), global_seed(seed, network.device):
            descend(loss_of, list(trained.values()), training, batches, network.most_at_once)
        return copies_of(trained)
