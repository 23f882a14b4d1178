"""How a model's quality is named and shown. Nothing else in a report's page assumes a measure."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from fedforget.protocol.findings import ACCURACY, Measure

# By task: what `test_by_class` is measured in, and what its rows are.
GROUPS = {
    "multiclass": ("recall", "class"),
    "binary": ("recall", "class"),
    "multilabel": ("AUROC", "label"),
    "segmentation": ("Dice", "structure"),
}


def percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


@dataclass(frozen=True)
class Quality:
    measure: Measure
    group_measure: str
    group: str

    @classmethod
    def of(cls, report: Mapping[str, Any]) -> Self:
        """A report that names no task is from when every model was a classifier."""
        measure = Measure(**report["measure"]) if "measure" in report else ACCURACY
        return cls(measure, *GROUPS.get(report.get("task", "multiclass"), ("score", "group")))

    @property
    def has_classes(self) -> bool:
        return self.group == "class"

    @property
    def scale(self) -> str:
        if self.measure == ACCURACY:
            return "In percent, with 95% intervals."
        better = f"{'Higher' if self.measure.higher_is_better else 'Lower'} is better."
        if self.measure.is_relative:
            return f"With 95% intervals. {better}"
        return f"From 0 to 1, with 95% intervals. {better} A point is 0.01."

    def value(self, score: float) -> str:
        if self.measure == ACCURACY:
            return percent(score)
        if not self.measure.is_relative:
            return f"{score:.3f}"
        return f"{score:,.0f}" if 1000 <= abs(score) < 10**9 else f"{score:#.4g}"

    def group_value(self, score: float) -> str:
        return percent(score) if self.has_classes else f"{score:.3f}"

    def amount(self, drop: float) -> str:
        return percent(abs(drop)) + ("%" if self.measure.is_relative else " points")

    @property
    def score_name(self) -> str:
        """Of the figures that a training steers by, which are turned so that higher is better."""
        if self.measure.is_relative:
            return "score"
        return self.measure.name if self.measure.higher_is_better else f"1 - {self.measure.name}"
