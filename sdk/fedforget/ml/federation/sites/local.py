"""A site in this process. A worker runs it for hosted data, and an agent for its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

from torch import Tensor

from fedforget.ml.federation.sites.ascent import ascend, choose, is_spared
from fedforget.ml.federation.sites.base import Inputs, Reply
from fedforget.ml.federation.sites.gradient import mean_gradient, next_records, take_steps
from fedforget.ml.federation.sites.head import RECORDS_PER_CLASS, HeadTrainer
from fedforget.ml.federation.sites.replay import Replayer
from fedforget.ml.measures import membership, statistics
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.generator import RECORDS_FOR_SCALE, scale_of
from fedforget.ml.models.network import Network
from fedforget.ml.models.personal import personalised
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.training import train_locally
from fedforget.protocol import orders
from fedforget.protocol.marks import RecordIndex, fingerprints
from fedforget.protocol.orders import FEWEST_SCORED, Census, Order, Summary
from fedforget.protocol.scope import Selection


class LocalSite:
    """It does whatever it is asked. `GuardedSite` is the one that an agent runs."""

    def __init__(
        self,
        network: Network,
        records: Records,
        ids: Sequence[str],
        id_key: str,
        *,
        subjects: Sequence[str] | None = None,
        were_row_numbers: bool = False,
    ) -> None:
        self.network, self.records, self._id_key = network, records, id_key
        self.index = RecordIndex(
            id_key, ids, records.arrays, subjects=subjects, were_row_numbers=were_row_numbers
        )
        self._head_trainer: HeadTrainer | None = None
        self._masks: dict[Selection, Tensor] = {}
        self._last_retained: tuple[Selection, Records] | None = None

    def begin(self, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        return partial(self.carry_out, order, inputs)

    def carry_out(self, order: Order, inputs: Inputs) -> Reply:
        before = self.network.flops
        reply = self._dispatch(order, inputs)
        return replace(reply, summary=replace(reply.summary, flops=self.network.flops - before))

    def forget_the_job(self) -> None:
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
        if self._last_retained is None or self._last_retained[0] != exclude:
            self._last_retained = exclude, self.records[~self.selected(exclude)]
        return self._last_retained[1]

    def _forgotten(self, forget: Selection) -> Records:
        return self.records[self.selected(forget)]

    def _seed(self, group: Records, asked: int) -> int:
        """For shuffling and sampling this group of records."""
        return asked

    def _sample(self, group: Records, most: int) -> Records:
        """The records behind a figure."""
        return group.sample(most, seeded(self._seed(group, 0)))

    def _fewest_trained_on(self, order: orders.Descent) -> int:
        return 2

    def _dispatch(self, order: Order, inputs: Inputs) -> Reply:
        match order:
            case orders.Bind():
                binding = self.index.binding(order.names)
                return Reply(Summary(examples=len(self.records), binding=binding))
            case orders.Find():
                found = len(set(self.index.rows(order.marks)))
                return Reply(Summary(examples=found, has_subjects=bool(self.index.subject_marks)))
            case orders.Count():
                return Reply(Summary(census=self._count(order)))
            case orders.Ascend():
                return self._ascend(order, inputs)
            case orders.ScoreForgotten():
                is_scored = self.selected(order.forget)
                if order.only_spared:
                    is_scored = is_scored & is_spared(len(self.records))
                forgotten = self.records[is_scored]
                models = self._personalised(inputs, forgotten, fit_norms=False)
                return Reply(self._score(forgotten, order.most, models))
        retained = self._retained(order.exclude)
        return self._on_retained(order, inputs, retained) if retained else Reply(Summary())

    def _on_retained(self, order: Order, inputs: Inputs, retained: Records) -> Reply:
        match order:
            case orders.Train():
                return self._train(order, inputs, retained)
            case orders.Gradient() | orders.LocalSteps():
                return self._descend(order, inputs, retained)
            case orders.TrainHead():
                return self._train_head(order, inputs, retained)
            case orders.ScoreRetained():
                return Reply(self._score_retained(order, inputs, retained))
            case orders.MeasureInputs() if len(retained) >= FEWEST_SCORED:
                scale = scale_of(self._sample(retained, RECORDS_FOR_SCALE))
                return Reply(Summary(input_scale=scale))
            case orders.Replay() if len(retained) >= FEWEST_SCORED:
                order = replace(order, seed=self._seed(retained, order.seed))
                replayed = Replayer(self.network, order, inputs, retained).run()
                return Reply(Summary(examples=len(retained), replayed=replayed))
        return Reply(Summary())

    def _ascend(self, order: orders.Ascend, inputs: Inputs) -> Reply:
        is_named = self.selected(order.forget) & ~self.selected(order.spare)
        targets, protected = self.records[is_named], self._retained(order.exclude)
        if "outsider" in inputs:
            usable = self.records[is_named & ~is_spared(len(self.records))]
            targets, protected = choose(self.network, inputs, usable)
        weights, steps = ascend(self.network, order, inputs, targets, protected)
        return Reply(Summary(examples=len(targets), steps=steps), weights)

    def _count(self, order: orders.Count) -> Census:
        classes = self.network.spec.record_classes
        retained, forgotten = self._retained(order.exclude), self._forgotten(order.forget)
        own: set[str] = set()
        if order.look_for:
            own.update(fingerprints(self._id_key, forgotten.arrays()))
            own.update(compress(self.index.subject_marks, self.selected(order.forget).tolist()))
        return Census(
            len(self.records),
            len(retained),
            len(forgotten),
            retained.labels.bincount(minlength=classes).tolist(),
            forgotten.labels.bincount(minlength=classes).tolist(),
            sorted(
                mark
                for mark in (order.exclude | order.forget).marks
                if not self.index.rows_of(mark)
            ),
            sorted(order.look_for & own),
            self.index.first_rows,
        )

    def _train(self, order: orders.Train, inputs: Inputs, retained: Records) -> Reply:
        seed, registered = self._seed(retained, order.seed), self.network.spec.training
        count = max(self._fewest_trained_on(order), round(order.share * len(retained)))
        training = replace(registered, lr=order.lr or registered.lr)
        used = retained.sample(count, seeded(seed))
        weights = train_locally(self.network, inputs["model"], used, training, seed)
        return Reply(Summary(examples=len(retained)), weights)

    def _descend(
        self, order: orders.Gradient | orders.LocalSteps, inputs: Inputs, retained: Records
    ) -> Reply:
        seed = self._seed(retained, order.seed)
        count = min(max(order.count, self._fewest_trained_on(order)), len(retained))
        step_seed, model = derive_seed(seed, "at", order.start), inputs["model"]
        if isinstance(order, orders.Gradient):
            is_all = len(retained) <= orders.FEWEST_IN_GRADIENT and count == len(retained)
            used = retained if is_all else next_records(retained, seed, order.start, count)
            gradient = mean_gradient(self.network, model, used, step_seed)
            return Reply(Summary(examples=count), gradient)
        # The first `count` are distinct. Any more are the same records again.
        distinct = retained.sample(count, seeded(step_seed))
        used = next_records(distinct, step_seed, 0, max(order.count, count, 2 * order.steps))
        weights = take_steps(self.network, model, used, order, step_seed)
        return Reply(Summary(examples=count, steps=order.steps), weights)

    def _train_head(self, order: orders.TrainHead, inputs: Inputs, retained: Records) -> Reply:
        key = order.features_key, order.exclude
        if self._head_trainer is None or self._head_trainer.key != key:
            enough = RECORDS_PER_CLASS * (self.network.spec.num_classes or 10)
            count = max(enough, self._fewest_trained_on(order))
            count = len(retained) if order.every_record else count
            used = retained.sample(count, seeded(self._seed(retained, 0)))
            self._head_trainer = HeadTrainer(self.network, inputs["model"], used, key)
        head = self._head_trainer.train(inputs["head"], self._seed(retained, order.seed), order.lr)
        return Reply(Summary(examples=len(retained)), head)

    def _personalised(self, inputs: Inputs, records: Records, *, fit_norms: bool) -> Inputs:
        if not self.network.spec.has_personal_tensors or len(records) < FEWEST_SCORED:
            return inputs
        return {
            name: personalised(self.network, weights, records, fit_norms=fit_norms)
            for name, weights in inputs.items()
        }

    def _score_retained(
        self, order: orders.ScoreRetained, inputs: Inputs, retained: Records
    ) -> Summary:
        models = self._personalised(inputs, retained, fit_norms=order.fit_personal)
        summary = self._score(retained, order.most, models)
        is_by_class = order.most_of_a_class and self.network.spec.has_classes
        for label in retained.labels.unique().tolist() if is_by_class else ():
            if len(own := retained[retained.labels == label]) >= FEWEST_SCORED:
                sample = self._sample(own, order.most_of_a_class)
                logits = {name: self.network.logits(each, sample) for name, each in models.items()}
                summary.scores[str(label)] = statistics.accuracies(logits, sample.labels)
        return summary

    def _score(self, records: Records, most: int, inputs: Inputs) -> Summary:
        summary, task = Summary(examples=len(records)), self.network.task
        if len(records) < FEWEST_SCORED:
            return summary
        sample = self._sample(records, max(most, FEWEST_SCORED))
        scored = {n: self.network.score(w, sample) for n, w in inputs.items() if n != "calibration"}
        quality = {name: e for name, each in scored.items() if (e := task.estimate(each))}
        if quality.keys() == scored.keys():
            summary.scores["accuracy"] = quality
        if "calibration" in inputs:
            tables = {name: task.membership_table(each) for name, each in scored.items()}
            tests, curves = membership.score(tables, sample.labels, inputs["calibration"])
            return replace(summary, scores=summary.scores | tests, curves=curves)
        if scored.keys() == {"original", "result"}:
            return replace(summary, drop=task.drop(scored["original"], scored["result"]))
        return summary
