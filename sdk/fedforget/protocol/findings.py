"""What an audit found, as a signed report states it. Rates are fractions, from 0 to 1."""

from dataclasses import dataclass, field
from typing import Literal

from fedforget.protocol.fields import Strict

Verdict = Literal["passed", "failed", "inconclusive"]
SubjectKind = Literal["client", "class", "probe", "start"]
MeasuredOn = Literal["hold-out", "retained records"]
ClassMeasure = Literal["recall", "ranking", "overlap"]
CLASS_MEASURES = {"recall": "recall", "ranking": "AUROC", "overlap": "Dice"}
Outcome = Literal["cleared", "remains", "unclear", "no-signal", "reported"]


@dataclass(frozen=True)
class Measure:
    """What a task's quality is measured in."""

    name: str
    higher_is_better: bool = True
    # False: it runs from 0 to 1, and a loss is in points. True: a loss is a share of the original.
    is_relative: bool = False

    def is_a_fall(self, drop: float) -> bool:
        """A drop is quality lost. Where lower is better, the measure then rises."""
        return (drop > 0) == self.higher_is_better


ACCURACY = Measure("accuracy")


@dataclass(frozen=True)
class Estimate(Strict):
    """A value with its 95% interval, and the number of records behind it."""

    value: float
    low: float
    high: float
    count: int


# By model: "original", "result", "relapsed" (the result after more training) and "reference".
ByModel = dict[str, Estimate]
# The share of the records that a test flags, by the share of unseen records that it flags.
Curve = dict[str, ByModel]


@dataclass(frozen=True)
class Rule:
    found_above: float  # the data is found if the whole interval lies above this
    clear_below: float  # a model is clear if the whole interval lies below this,
    clear_value: float  # and the value itself is at most this


@dataclass(frozen=True)
class Check:
    """One test of one subject: a client's records, a class, a probe set or the declared start."""

    test: str
    subject_kind: SubjectKind
    subject: str
    scores: ByModel
    outcome: Outcome
    rule: Rule | None = None
    curve: Curve | None = None


@dataclass(frozen=True)
class ClassLoss:
    """A class that is really worse: the interval allows for the number of classes judged."""

    label: str
    measure: ClassMeasure
    drop: Estimate
    tolerance: float


@dataclass(frozen=True)
class Utility:
    measured_on: MeasuredOn
    drop: Estimate
    tolerance: float
    # "explained": more was lost than the tolerance, and is shown to be what the data was worth.
    outcome: Literal["kept", "explained", "damaged", "unclear"]
    class_losses: list[ClassLoss] = field(default_factory=list)
    too_small_to_judge: list[str] = field(default_factory=list)
    without_records: list[str] = field(default_factory=list)  # classes of which nothing stays
    control_drop: Estimate | None = None  # of the same training with the data, if that was run


@dataclass(frozen=True)
class Assumption:
    """Something that the verdict rests on, and that the service could not see for itself."""

    name: str
    statement: str
    # "trusted": no test exists. "untested": one does, and it could not be run or did not settle it.
    status: Literal["tested", "trusted", "untested", "in-doubt"] = "trusted"
    note: str = ""


@dataclass(frozen=True)
class Accuracy:
    """In the task's measure. By class, it is recall where each record has one class."""

    test: ByModel = field(default_factory=dict)
    retained: ByModel = field(default_factory=dict)
    forgotten: ByModel = field(default_factory=dict)
    test_by_class: dict[str, ByModel] = field(default_factory=dict)
    retained_by_client: dict[str, ByModel] = field(default_factory=dict)
    forgotten_by_client: dict[str, ByModel] = field(default_factory=dict)


@dataclass(frozen=True)
class NotRun:
    test: str
    why: str


@dataclass(frozen=True)
class Cost:
    seconds: float
    flops: int
    exchanges: int  # rounds of communication with sites

    def __add__(self, other: "Cost") -> "Cost":
        seconds = round(self.seconds + other.seconds, 3)
        return Cost(seconds, self.flops + other.flops, self.exchanges + other.exchanges)


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    exact: bool
    reasons: list[str]
    utility: Utility | None
    checks: list[Check]
    accuracy: Accuracy
    not_run: list[NotRun]
    assumptions: list[Assumption]
    measure: Measure = ACCURACY
