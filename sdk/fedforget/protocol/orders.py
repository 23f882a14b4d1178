"""The few things that a site can be asked to do, and all that it says in return.

Weights travel beside an order, under the names that its docstring gives. `exclude` is what the site
must not train on; `forget` is the part of that which this job is about.
"""

from dataclasses import dataclass, field
from typing import Literal

from fedforget.protocol.fields import Strict
from fedforget.protocol.findings import ByModel, Curve, Estimate
from fedforget.protocol.scope import Selection

GeneratorNorm = Literal["group", "batch"]
# What a site's owner can allow beyond weights after real training, and scores over groups.
Allowance = Literal["gradients", "ascent"]
ALLOWANCES: tuple[Allowance, ...] = ("gradients", "ascent")

FEWEST_SCORED = 10  # a site withholds any score over fewer records
FEWEST_IN_GRADIENT = 64  # or all that it holds: a gradient of few records can give them away


@dataclass(frozen=True, kw_only=True)
class Bind(Strict):
    """Give the marks of the records with these `names`, by which they can be found again."""

    op: Literal["bind"] = "bind"
    names: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Find(Strict):
    """Say how many records have any of these marks."""

    op: Literal["find"] = "find"
    marks: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Count(Strict):
    """Count the records, and say which of the marks in `look_for` are to be forgotten."""

    op: Literal["count"] = "count"
    exclude: Selection
    forget: Selection
    look_for: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class MeasureInputs(Strict):
    """The mean and the deviation of each channel, over retained records."""

    op: Literal["measure-inputs"] = "measure-inputs"
    exclude: Selection


@dataclass(frozen=True, kw_only=True)
class Train(Strict):
    """Train `model` as in an ordinary round, on a `share` of the retained records."""

    op: Literal["train"] = "train"
    exclude: Selection
    seed: int
    lr: float | None = None  # if not the registered one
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
class LocalSteps(Strict):
    """Take `steps` steps from `model`, which share the records that a `Gradient` would use."""

    op: Literal["local-steps"] = "local-steps"
    exclude: Selection
    seed: int
    start: int
    count: int
    steps: int
    optimizer: Literal["muon", "adam"]
    rate: float


@dataclass(frozen=True, kw_only=True)
class TrainHead(Strict):
    """Train `head` on the frozen backbone of `model`. Features are kept under `features_key`."""

    op: Literal["train-head"] = "train-head"
    exclude: Selection
    seed: int
    features_key: str
    every_record: bool = False  # or only as many as a head needs
    lr: float | None = None


@dataclass(frozen=True, kw_only=True)
class Ascend(Strict):
    """Push `model` away from the records to forget, protecting what `generator` makes.

    With a model `outsider`, only from those that it cannot explain, and none of the audit's share.
    """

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
    """The quality of each model sent, on up to `most` retained records.

    With `most_of_a_class`, also each class's recall, under the class's index.
    """

    op: Literal["score-retained"] = "score-retained"
    exclude: Selection
    most: int
    most_of_a_class: int = 0
    fit_personal: bool = True  # False: of normalisation layers, only measure the statistics


@dataclass(frozen=True, kw_only=True)
class ScoreForgotten(Strict):
    """The quality of each model sent; and, with `calibration`, its membership tests."""

    op: Literal["score-forgotten"] = "score-forgotten"
    forget: Selection
    most: int
    only_spared: bool = False  # the share that no ascent on chosen records sees


@dataclass(frozen=True, kw_only=True)
class Replay(Strict):
    """Repeat an ordinary round from `model`, and say how the recorded `update` compares."""

    op: Literal["replay"] = "replay"
    exclude: Selection
    seed: int
    lr: float | None = None
    diagnose: bool = True  # False: only say whether it matches, which costs less


Descent = Train | Gradient | LocalSteps | TrainHead
TrainingOrder = Descent | Ascend
Order = (
    Bind | Find | Count | MeasureInputs | TrainingOrder | ScoreRetained | ScoreForgotten | Replay
)


@dataclass(frozen=True)
class Binding(Strict):
    marks: dict[str, list[str]]  # by name, for the records that are there
    has_row_numbers: bool
    first_rows: str | None
    counts: dict[str, int] = field(default_factory=dict)  # of each name's records
    has_subjects: bool = False


@dataclass(frozen=True)
class Census(Strict):
    records: int
    retained: int
    forgotten: int
    # A remote site gives these only roughly, but a 0 among the retained is exact.
    retained_by_class: list[int]
    forgotten_by_class: list[int]
    unknown_marks: list[str]
    copies: list[str]  # of the marks that were looked for
    first_rows: str | None  # one hash of the first records
    allows: tuple[Allowance, ...] = ALLOWANCES


@dataclass(frozen=True)
class InputScale(Strict):
    mean: list[float]
    deviation: list[float]


ReplayFinding = Literal["matches", "rate", "frozen", "noise", "class-weights", "differs"]


@dataclass(frozen=True)
class Replayed(Strict):
    finding: ReplayFinding
    distance: float  # of the update from the replays, against their spread. Under 1 is a match
    length: float  # of the update along that mean, as a multiple of the mean's
    idle: list[str] = field(default_factory=list)  # tensors that only the replays move


@dataclass(frozen=True)
class Summary(Strict):
    flops: int = 0
    examples: int = 0
    steps: int = 0
    has_subjects: bool = False  # in answer to `Find`: whether it knows whose its records are
    binding: Binding | None = None
    census: Census | None = None
    input_scale: InputScale | None = None
    replayed: Replayed | None = None
    scores: dict[str, ByModel] = field(default_factory=dict)
    drop: Estimate | None = None  # from "original" to "result", on the same records
    curves: dict[str, Curve] = field(default_factory=dict)
