"""The few things that a site can be asked to do, and all that it says in return.

Weights travel beside an order, under the names that its docstring gives. `exclude` is what the site
must not train on; `forget` is the part of that which this job is about.
"""

from dataclasses import dataclass, field
from typing import Literal

from fedforget.protocol.fields import Strict
from fedforget.protocol.findings import ByModel, Curve
from fedforget.protocol.scope import Selection
from fedforget.protocol.spec import Training

GeneratorNorm = Literal["group", "batch"]

FEWEST_SCORED = 10  # a site withholds any score over fewer records
FEWEST_IN_GRADIENT = 64  # or all that it holds: a gradient of few records can give them away


@dataclass(frozen=True, kw_only=True)
class Bind(Strict):
    """Give the marks of the records with these `names`, by which they can be found again."""

    op: Literal["bind"] = "bind"
    names: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Count(Strict):
    """Count the records, and say which of the fingerprints in `look_for` are to be forgotten."""

    op: Literal["count"] = "count"
    exclude: Selection
    forget: Selection
    look_for: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Train(Strict):
    """Train `model` as in an ordinary round, on a `share` of the retained records."""

    op: Literal["train"] = "train"
    exclude: Selection
    training: Training
    seed: int
    share: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Gradient(Strict):
    """The mean gradient of `model` on `count` retained records, from `start` in a seeded order."""

    op: Literal["gradient"] = "gradient"
    exclude: Selection
    seed: int
    start: int
    count: int


@dataclass(frozen=True, kw_only=True)
class TrainHead(Strict):
    """Train `head` on the frozen backbone of `model`. Features are kept under `features_key`."""

    op: Literal["train-head"] = "train-head"
    exclude: Selection
    training: Training
    seed: int
    features_key: str


@dataclass(frozen=True, kw_only=True)
class Ascend(Strict):
    """Push `model` away from the records to forget, protecting what `generator` makes."""

    op: Literal["ascend"] = "ascend"
    exclude: Selection
    forget: Selection
    spare: Selection  # already out of `model`, so not to be touched even if in `forget`
    seed: int
    generator_norm: GeneratorNorm
    project: bool
    protect_retained: bool
    loss: Literal["margin", "cross-entropy"]
    steps: int | None
    step_size: float | None


@dataclass(frozen=True, kw_only=True)
class ScoreRetained(Strict):
    """The accuracy of each model sent, on up to `most` retained records.

    With `most_of_a_class`, also each class's recall, under the class's index.
    """

    op: Literal["score-retained"] = "score-retained"
    exclude: Selection
    most: int
    most_of_a_class: int = 0


@dataclass(frozen=True, kw_only=True)
class ScoreForgotten(Strict):
    """The accuracy of each model sent; and, with `calibration`, its membership tests."""

    op: Literal["score-forgotten"] = "score-forgotten"
    forget: Selection
    most: int


TrainingOrder = Train | Gradient | TrainHead | Ascend
Order = Bind | Count | TrainingOrder | ScoreRetained | ScoreForgotten


@dataclass(frozen=True)
class Binding(Strict):
    marks: dict[str, list[str]]  # by name, for the records that are there
    has_row_numbers: bool
    first_rows: str | None


@dataclass(frozen=True)
class Census(Strict):
    records: int
    retained_by_class: list[int]
    forgotten_by_class: list[int]
    unknown_marks: list[str]
    copies: list[str]  # of the fingerprints that were looked for
    first_rows: str | None  # one hash of the first records
    # By channel, over retained records. Empty where those are few.
    input_mean: list[float]
    input_deviation: list[float]


@dataclass(frozen=True)
class Summary(Strict):
    flops: int = 0
    examples: int = 0
    steps: int = 0
    binding: Binding | None = None
    census: Census | None = None
    scores: dict[str, ByModel] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
