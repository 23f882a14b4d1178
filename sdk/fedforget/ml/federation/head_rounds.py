"""Ordinary rounds that train only the head, on features that each site computes once."""

from fedforget.ml.federation.rounds import Federation, RecordedRound
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.weights import Weights
from fedforget.protocol import orders


class HeadRounds:
    def __init__(self, federation: Federation, backbone: Weights, *, every_record: bool) -> None:
        self._federation, self._backbone, self._every_record = federation, backbone, every_record
        # A site must not reuse another backbone's features, even from an earlier try at this job.
        self._key = f"{federation.exchanges}/{sum(float(w.sum()) for w in backbone.values())}"

    def train(self, weights: Weights, like: RecordedRound, seed: int) -> Weights:
        federation = self._federation

        def order(name: str) -> orders.Order:
            return orders.TrainHead(
                exclude=federation.exclude.at(name),
                seed=derive_seed(seed, name),
                features_key=self._key,
                every_record=self._every_record,
                lr=like.lr,
            )

        head = {name: weights[name] for name in federation.network.head.parameter_names}
        inputs = {"model": self._backbone, "head": head}
        return weights | federation.average(like.clients, order, inputs)
