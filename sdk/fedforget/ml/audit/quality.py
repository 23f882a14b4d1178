"""Whether the result is as good as the original: overall, and for each class.

The yardstick is always the original. A loss past the tolerance passes only where it is shown to be
what the erased data was worth.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist

import torch
from torch import Tensor

from fedforget.ml.federation import utility
from fedforget.ml.federation.rounds import MOST_SCORED, Federation
from fedforget.ml.measures import statistics
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.ml.tasks.base import Scored
from fedforget.protocol.findings import (
    ClassLoss,
    ClassMeasure,
    Estimate,
    MeasuredOn,
    Utility,
)
from fedforget.protocol.orders import FEWEST_SCORED

# Each is a multiple of the tolerance on overall accuracy, so that one setting moves them all.
SURELY_UNDER = 2  # for the top of the overall interval
RANKING_TOLERANCE, OVERLAP_TOLERANCE, RECALL_TOLERANCE = 1, 2.5, 5
# Honest retrainings put the border between like classes in different places, with one class gaining
# what another loses. While the mean recall is kept, a class may lose this much of its own.
TRADED_RECALL = 12.5

FALSE_ALARMS = 0.025  # over all of a model's classes, from sampling alone
MOST_OF_A_CLASS = 500  # records that a site scores
MOST_WORTH = 4  # times its share of the records: data is not credited with more of a loss

Drops = dict[tuple[int, ClassMeasure], Estimate]  # by class and measure, with 95% intervals


class Yardstick:
    """The original's quality, on the hold-out or else on the records that stay at the sites."""

    def __init__(
        self, federation: Federation, original: Weights, holdout: Records | None, tolerance: float
    ) -> None:
        self.federation, self.original, self.tolerance = federation, original, tolerance
        self.task, self.has_classes = federation.network.task, federation.network.spec.has_classes
        self.kept, self.lost = utility.class_counts(federation)
        # Only when every site has answered is it known that nothing of a class stays.
        gone = (self.kept == 0) & (self.lost > 0) & (not federation.unreachable) & self.has_classes
        erased = federation.exclude.classes
        self.without_records = frozenset(gone.nonzero().flatten().tolist()) - erased
        self.classes = sorted(set(range(len(gone))) - erased - self.without_records)
        self.holdout = holdout
        self.is_judged = holdout.has_label(frozenset(self.classes)) if holdout else torch.empty(0)
        self.is_on_holdout = bool(self.is_judged.any())
        self._recall: dict[int, float] = {}  # the original's, once it has been measured

    def judge(
        self,
        result: Weights,
        scored: Mapping[str, Scored],
        control: Callable[[], Weights | None] | None,
    ) -> Utility | None:
        """`scored` is on the hold-out. `control` trains as the result did, but with the data."""
        if self.is_on_holdout:
            drops = self._drops(scored["original"], scored["result"])
            judged = self._utility("hold-out", *drops) if drops else None
        else:
            judged = self._compare_at_sites(result)
        if judged is None or control is None or not self._could_be_the_data(judged):
            return judged
        if (weights := control()) is None:
            return judged
        if self.holdout and self.is_on_holdout:
            drops = self._drops(
                scored["original"], self.federation.network.score(weights, self.holdout)
            )
        else:
            drops = self._drops_at_sites(weights)
        overall, by_class = drops or (judged.drop, {})
        judged = replace(judged, control_drop=overall)
        return replace(judged, outcome="explained") if self._recovers(judged, by_class) else judged

    def _compare_at_sites(self, result: Weights) -> Utility | None:
        drops = self._drops_at_sites(result)
        judged = drops and self._utility("retained records", *drops)
        if judged and self.federation.unreachable and judged.outcome != "damaged":
            return replace(judged, outcome="unclear")  # what they alone taught would not show
        return judged or None

    def _drops(self, before: Scored, after: Scored) -> tuple[Estimate, Drops] | None:
        before, after = before[self.is_judged], after[self.is_judged]
        if (overall := self.task.drop(before, after)) is None:
            return None
        if self.has_classes:
            return overall, self._class_drops((before.logits, after.logits), before.observed[1])
        by_group = self.task.group_drops(before, after).items()
        return overall, {(label, self.task.group_measure): drop for label, drop in by_group}

    def _class_drops(self, pair: tuple[Tensor, Tensor], labels: Tensor) -> Drops:
        right = [statistics.is_right(logits, labels) for logits in pair]
        scores = [logits[:, self.classes].double().nan_to_num(0).log_softmax(1) for logits in pair]
        drops: Drops = {}
        for column, label in enumerate(self.classes):
            own = labels == label
            if (count := int(own.sum())) >= FEWEST_SCORED:
                self._recall[label] = float(right[0][own].float().mean())
                drops[label, "recall"] = statistics.weighted_drop(
                    right[0][own], right[1][own], torch.ones(count)
                )
                if len(labels) - count >= FEWEST_SCORED:
                    drops[label, "ranking"] = statistics.auc_drop(
                        scores[0][:, column], scores[1][:, column], own
                    )
        return drops

    def _drops_at_sites(self, weights: Weights) -> tuple[Estimate, Drops] | None:
        pair = {"original": self.original, "result": weights}
        by_client = self.federation.retained_scores(pair, MOST_SCORED, MOST_OF_A_CLASS)

        by_class: Drops = {}
        for label in self.classes:
            told = [
                each.scores[str(label)] for each in by_client.values() if str(label) in each.scores
            ]
            if told:
                before, after = (
                    statistics.pooled(scores[name] for scores in told) for name in pair
                )
                self._recall[label] = before.value
                by_class[label, "recall"] = statistics.unpaired_drop(before, after)
        drops = [each.drop for each in by_client.values() if each.drop]
        return (statistics.weighted_mean(drops), by_class) if drops else None

    def _utility(self, measured_on: MeasuredOn, overall: Estimate, by_class: Drops) -> Utility:
        recalls = [drop.value for (_, measure), drop in by_class.items() if measure == "recall"]
        is_a_trade = sum(recalls) <= self.tolerance * len(recalls)
        losses = [
            ClassLoss(str(label), measure, corrected, allowed)
            for (label, measure), drop in by_class.items()
            if (corrected := _corrected(drop, len(by_class))).low
            > (allowed := self._allowed(label, measure, is_a_trade))
        ]
        judged_groups = {label for label, _ in by_class}
        judged = Utility(
            measured_on,
            overall,
            self.tolerance,
            "kept",
            losses,
            [str(label) for label in self._groups if label not in judged_groups],
            [str(label) for label in sorted(self.without_records)],
        )
        if losses or overall.low > self.tolerance:
            return replace(judged, outcome="damaged")
        return judged if self._is_within(overall) else replace(judged, outcome="unclear")

    @property
    def _groups(self) -> Sequence[int]:
        """The classes, labels or structures that must not be lost. A mask's background is none."""
        spec = self.federation.network.spec
        return (
            self.classes
            if self.has_classes
            else range(spec.task == "segmentation", spec.num_classes)
        )

    def _allowed(self, label: int, measure: ClassMeasure, is_a_trade: bool) -> float:
        if measure != "recall":
            return self.tolerance * (
                RANKING_TOLERANCE if measure == "ranking" else OVERLAP_TOLERANCE
            )
        traded = TRADED_RECALL * self._recall[label] if is_a_trade else 0
        return self.tolerance * max(RECALL_TOLERANCE, traded)

    def _is_within(self, drop: Estimate) -> bool:
        return drop.value <= self.tolerance and drop.high <= SURELY_UNDER * self.tolerance

    def _could_be_the_data(self, judged: Utility) -> bool:
        """A control that did well by luck must not pin a large loss on a few records."""
        is_blind = judged.measured_on != "hold-out" and self.federation.unreachable
        if is_blind or not (judged.class_losses or judged.drop.value > self.tolerance):
            return False
        share = self.lost / (self.kept + self.lost).clamp(min=1)
        overall = self.lost[self.classes].sum() / (self.kept + self.lost)[self.classes].sum()
        return judged.drop.value <= self.tolerance + MOST_WORTH * float(overall) and all(
            loss.drop.low
            <= loss.tolerance + MOST_WORTH * float(share[int(loss.label) * self.has_classes])
            for loss in judged.class_losses
        )

    def _recovers(self, judged: Utility, control: Drops) -> bool:
        """Whether the control passes the gate wherever the result does not, by a clear gain."""
        assert judged.control_drop
        for loss in judged.class_losses:
            drop = control.get((int(loss.label), loss.measure))
            if drop is None or drop.value > loss.drop.value / 2:
                return False
            if _corrected(drop, len(control)).low > loss.tolerance:
                return False
        return self._is_within(judged.control_drop)


def _corrected(drop: Estimate, comparisons: int) -> Estimate:
    """Bonferroni's wider interval."""
    widening = NormalDist().inv_cdf(1 - FALSE_ALARMS / comparisons) / statistics.Z
    low = drop.value - (drop.value - drop.low) * widening
    high = drop.value + (drop.high - drop.value) * widening
    return Estimate(drop.value, max(low, -1), min(high, 1), drop.count)
