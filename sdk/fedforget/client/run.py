"""A retraining in the operator's own pipeline, as the service watches it."""

import hashlib
from collections.abc import Mapping

from safetensors.torch import save

from fedforget.checkpoints.reading import WeightsLike
from fedforget.client.model import Model
from fedforget.client.tensors import plain_weights
from fedforget.client.transport import Transport, path_of
from fedforget.errors import FedforgetError
from fedforget.ml.models.weights import Weights, for_saving, weighted_average
from fedforget.protocol.api.pipeline import RunOut
from fedforget.protocol.spec import mismatch


class Run:
    """`weights` are where to go on from: the start, or the last round that was recorded."""

    def __init__(self, transport: Transport, model: Model, info: RunOut) -> None:
        self._transport, self._spec, self.info = transport, model.info.spec, info
        self._path = path_of("unlearn-requests", info.request_id, "run")
        self.weights: Weights = (
            {} if info.finished else model.state_dict_of(f"{self._path}/weights")
        )
        self._latest = {
            s.name: self.weights[s.name].clone() for s in self._spec.exchanged if self.weights
        }

    @property
    def rounds_left(self) -> range:
        """The numbers of the rounds that are still due."""
        return range(self.info.rounds_done + 1, self.info.rounds_due + 1)

    def record_round(
        self,
        number: int,
        updates: Mapping[str, tuple[WeightsLike, float]] | None = None,
        result: WeightsLike | None = None,
        *,
        clients: Mapping[str, float] | None = None,
        lr: float | None = None,
        deltas: bool = False,
        trust_base: bool = False,
    ) -> RunOut:
        """As `Model.record_round`, from round 1. Only the result and the counts are sent."""
        counts = {str(name): float(update[1]) for name, update in (updates or {}).items()}
        counts = counts or {str(name): float(count) for name, count in (clients or {}).items()}
        if not any(counts.values()) or (result is None and not updates):
            raise FedforgetError("A run's round needs `updates`, or else `result` and `clients`.")
        if result is None:
            result = self._average(updates or {}, are_deltas=deltas)
        weights = plain_weights(result, self._spec.manifest)
        content = save(weights)
        self._transport.upload("PUT", f"{self._path}/result", content)
        body = {
            "examples": counts,
            "sha256": hashlib.sha256(content).hexdigest(),
            "trust_base": trust_base,
        }
        self.info = RunOut.model_validate(
            self._transport.call("PUT", f"{self._path}/rounds/{number}", body)
        )
        self._latest = {name: tensor.clone() for name, tensor in self._by_name(weights).items()}
        self.weights = self.weights | {
            name: tensor.clone() for name, tensor in self._latest.items()
        }
        return self.info

    def _by_name(self, weights: Weights) -> Weights:
        """The exchanged tensors, under each of their names."""
        own = {
            spec.name: weights[spec.name] for spec in self._spec.exchanged if spec.name in weights
        }
        strays = {n: w.shape for n, w in weights.items() if n not in self.weights}
        if fault := mismatch(self._spec.exchanged, {n: w.shape for n, w in own.items()} | strays):
            raise FedforgetError(f"These weights are not the model's: {fault}.")
        owners = {s.tied_to or s.name: own[s.name] for s in self._spec.exchanged if s.name in own}
        return {spec.name: owners[spec.tied_to or spec.name] for spec in self._spec.exchanged}

    def _average(
        self, updates: Mapping[str, tuple[WeightsLike, float]], *, are_deltas: bool
    ) -> Weights:
        def in_double(source: WeightsLike) -> Weights:
            weights = self._by_name(
                plain_weights(source, self._spec.manifest, are_deltas=are_deltas)
            )
            return {name: tensor.double() for name, tensor in weights.items()}

        mean = weighted_average((in_double(source), count) for source, count in updates.values())
        reached = {n: self._latest[n] + t if are_deltas else t for n, t in mean.items()}
        return for_saving(
            {
                n: (t if self._latest[n].is_floating_point() else t.round()).to(
                    self._latest[n].dtype
                )
                for n, t in reached.items()
            }
        )

    def finish(self, *, early: bool = False) -> None:
        """Have the last round's result audited. `early` stops before the rounds that are due."""
        answer = self._transport.call("POST", f"{self._path}/finish", {"early": early})
        self.info = RunOut.model_validate(answer)
