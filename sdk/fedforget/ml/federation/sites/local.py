"""A site in this process. A worker runs it for hosted data, and an agent for its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fedforget.ml.federation.sites.ascent import ascend
from fedforget.ml.federation.sites.base import Inputs, Reply
from fedforget.ml.federation.sites.gradient import mean_gradient, next_records
from fedforget.ml.federation.sites.head import HeadTrainer
from fedforget.ml.measures import membership, statistics
from fedforget.ml.models.network import Network, derive_seed
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.training import train_locally
from fedforget.protocol import orders
from fedforget.protocol.marks import RecordIndex, fingerprints
from fedforget.protocol.orders import FEWEST_SCORED, Binding, Census, Order, Summary
from fedforget.protocol.scope import Selection

RECORDS_FOR_SCALE = 256


class LocalSite:
    def __init__(
        self,
        network: Network,
        records: Records,
        ids: Sequence[str],
        id_key: str,
        *,
        were_row_numbers: bool = False,
    ) -> None:
        self.network, self.records, self._id_key = network, records, id_key
        self.index = RecordIndex(id_key, ids, records.arrays, were_row_numbers=were_row_numbers)
        self._head_trainer: HeadTrainer | None = None
        self._masks: dict[Selection, Tensor] = {}

    def begin(self, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        return partial(self.carry_out, order, inputs)

    def carry_out(self, order: Order, inputs: Inputs) -> Reply:
        before = self.network.flops
        reply = self._dispatch(order, inputs)
        return replace(reply, summary=replace(reply.summary, flops=self.network.flops - before))

    def drop_features(self) -> None:
        self._head_trainer = None

    def selected(self, selection: Selection) -> Tensor:
        """Remembered, since a job's every order names the same ids, and they may be many."""
        if selection not in self._masks:
            self._masks = dict(list(self._masks.items())[-1:]) | {selection: self._mask(selection)}
        return self._masks[selection]

    def _mask(self, selection: Selection) -> Tensor:
        chosen = self.records.has_label(selection.classes) | selection.everything
        chosen[self.index.rows(selection.marks)] = True
        return chosen

    def _retained(self, exclude: Selection) -> Records:
        return self.records[~self.selected(exclude)]

    def _forgotten(self, forget: Selection) -> Records:
        return self.records[self.selected(forget)]

    def _dispatch(self, order: Order, inputs: Inputs) -> Reply:
        match order:
            case orders.Bind():
                index = self.index
                binding = Binding(index.bind(order.names), index.has_row_numbers, index.first_rows)
                return Reply(Summary(examples=len(self.records), binding=binding))
            case orders.Count():
                return Reply(Summary(census=self._count(order)))
            case orders.Train():
                return self._train(order, inputs)
            case orders.Gradient():
                return self._gradient(order, inputs)
            case orders.TrainHead():
                return self._train_head(order, inputs)
            case orders.Ascend():
                forgotten = self.records[self.selected(order.forget) & ~self.selected(order.spare)]
                retained = self._retained(order.exclude)
                weights, steps = ascend(self.network, order, inputs, forgotten, retained)
                return Reply(Summary(examples=len(forgotten), steps=steps), weights)
            case orders.ScoreRetained():
                return self._score_retained(order, inputs)
            case orders.ScoreForgotten():
                return self._score(self._forgotten(order.forget), order.most, inputs)

    def _count(self, order: orders.Count) -> Census:
        classes, retained = self.network.spec.num_classes, self._retained(order.exclude)
        deviation = mean = torch.empty(0)
        if len(retained) >= FEWEST_SCORED:
            sample = retained.sample(RECORDS_FOR_SCALE, seeded(0)).inputs.float()
            deviation, mean = torch.std_mean(sample.transpose(0, 1).flatten(1), 1)
        forgotten = self._forgotten(order.forget)
        own = fingerprints(self._id_key, forgotten.arrays()) if order.look_for else ()
        return Census(
            len(self.records),
            retained.labels.bincount(minlength=classes).tolist(),
            forgotten.labels.bincount(minlength=classes).tolist(),
            sorted(
                mark
                for mark in (order.exclude | order.forget).marks
                if not self.index.rows_of(mark)
            ),
            sorted(order.look_for.intersection(own)),
            self.index.first_rows,
            mean.tolist(),
            deviation.tolist(),
        )

    def _train(self, order: orders.Train, inputs: Inputs) -> Reply:
        retained = self._retained(order.exclude)
        if not retained:
            return Reply(Summary())
        used = retained.sample(max(2, round(order.share * len(retained))), seeded(order.seed))
        weights = train_locally(self.network, inputs["model"], used, order.training, order.seed)
        return Reply(Summary(examples=len(retained)), weights)

    def _gradient(self, order: orders.Gradient, inputs: Inputs) -> Reply:
        retained = self._retained(order.exclude)
        if not retained:
            return Reply(Summary())
        used, seed = next_records(retained, order), derive_seed(order.seed, "at", order.start)
        gradient = mean_gradient(self.network, inputs["model"], used, seed)
        return Reply(Summary(examples=len(used)), gradient)

    def _train_head(self, order: orders.TrainHead, inputs: Inputs) -> Reply:
        retained = self._retained(order.exclude)
        if not retained:
            return Reply(Summary())
        key = order.features_key, order.exclude
        if self._head_trainer is None or self._head_trainer.key != key:
            self._head_trainer = HeadTrainer(self.network, inputs["model"], retained, key)
        head = self._head_trainer.train(inputs["head"], order.training, order.seed)
        return Reply(Summary(examples=len(retained)), head)

    def _score_retained(self, order: orders.ScoreRetained, inputs: Inputs) -> Reply:
        retained = self._retained(order.exclude)
        summary = self._score(retained, order.most, inputs).summary
        for label in retained.labels.unique().tolist() if order.most_of_a_class else ():
            own = self._score(retained[retained.labels == label], order.most_of_a_class, inputs)
            if own.summary.scores:
                summary.scores[str(label)] = own.summary.scores["accuracy"]
        return Reply(summary)

    def _score(self, records: Records, most: int, inputs: Inputs) -> Reply:
        if len(records) < FEWEST_SCORED:
            return Reply(Summary(examples=len(records)))
        sample = records.sample(max(most, FEWEST_SCORED), seeded(0))
        models = {name: weights for name, weights in inputs.items() if name != "calibration"}
        logits = {name: self.network.logits(weights, sample) for name, weights in models.items()}
        scores = {"accuracy": statistics.accuracies(logits, sample.labels)}
        tests, curves = (
            membership.score(logits, sample.labels, inputs["calibration"])
            if "calibration" in inputs
            else ({}, {})
        )
        return Reply(Summary(examples=len(records), scores=scores | tests, curves=curves))
