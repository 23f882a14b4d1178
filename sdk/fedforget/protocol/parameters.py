"""Each method's parameters. All have defaults that need no tuning, except `checkpoint`."""

import math
from dataclasses import dataclass, field
from typing import Literal

from fedforget.protocol.fields import Strict, setting

Method = Literal["auto", "conda", "fedcare", "retrain", "pipeline", "external"]

TOLERANCE = 0.02
ASSUMED_ROUNDS = 50  # the length of a training that was not recorded


def sites_needed(quorum: float, remaining_clients: int) -> int:
    return max(1, math.ceil(quorum * remaining_clients))


@dataclass(frozen=True, kw_only=True)
class Common(Strict):
    seed: int = setting(0, "On a CPU, the same seed and data give the same result.", ge=0, lt=2**31)
    site_deadline: float = setting(
        300.0, "Seconds of silence after which a remote site is left out.", gt=0, le=2_592_000
    )
    quorum: float = setting(0.5, "The share of remaining clients that must take part.", gt=0, le=1)
    tolerance: float = setting(
        TOLERANCE,
        "The loss of quality that may still pass: 0.02 is two points, or 2%.",
        gt=0,
        le=0.5,
    )
    send_to_leaver: bool = setting(
        False, "Let a remote client that is being forgotten be sent weights, as an edit needs."
    )


@dataclass(frozen=True, kw_only=True)
class AutoParameters(Common):
    max_cost: float = setting(2.0, "The most compute to spend, in full retrainings.", gt=0, le=10)
    require_passed: bool = setting(False, "Retrain in full if the verdict is anything else.")
    rounds: int | None = setting(None, "How long training was, if not recorded.", ge=1, le=100_000)


@dataclass(frozen=True, kw_only=True)
class CondaParameters(Common):
    alpha: float | None = setting(None, "α: dampen below this ratio. Default: chosen.", gt=0)
    dampening: float = setting(0.0, "λ: a chosen weight is scaled by min(λ·ratio, U).", ge=0)
    upper_bound: float = setting(1.0, "U.", ge=0, le=100)
    recover: bool = setting(
        True, "Where sites answer, dampen harder and then train the whole network briefly."
    )
    recovery_rounds: int = setting(
        0, "Rounds of FedCARE's head recovery, in place of that.", ge=0, le=1000
    )


@dataclass(frozen=True, kw_only=True)
class FedcareParameters(Common):
    ablation: Literal["M1", "M2", "M3", "M4", "M5"] | None = setting(None, "As in the paper.")
    loss: Literal["margin", "cross-entropy"] = setting("margin", "The paper: cross-entropy.")
    reference: Literal["mixed", "generated"] = setting(
        "mixed", "Mixed adds the site's retained records. The paper: generated."
    )
    records: Literal["chosen", "all"] = setting(
        "chosen", "Of a whole client, those that the other sites cannot explain. The paper: all."
    )
    steps: int | None = setting(
        None, "Steps of ascent. Default: a stopping rule.", ge=1, le=100_000
    )
    step_size: float | None = setting(None, "η in Eq. 14. Default: set at each step.", gt=0)
    reset_output: bool = setting(True, "Blank a forgotten class's output. The paper: false.")
    recovery_rounds: int = setting(5, "Rounds of recovery.", ge=0, le=1000)
    generator_steps: int = setting(200, "Steps of training for the generator.", ge=1, le=100_000)


@dataclass(frozen=True, kw_only=True)
class RetrainParameters(Common):
    rounds: int | None = setting(None, "Default: as many as were recorded.", ge=1, le=100_000)


@dataclass(frozen=True, kw_only=True)
class PipelineParameters(Common):
    rounds: int | None = setting(
        None, "How long the run is. Default: as many as were recorded.", ge=1, le=100_000
    )


@dataclass(frozen=True, kw_only=True)
class ExternalParameters(Common):
    checkpoint: str = field(
        metadata={
            "description": "An uploaded checkpoint's id.",
            "pattern": r"^[A-Za-z0-9_-]{1,64}$",
        }
    )


Parameters = (
    AutoParameters
    | CondaParameters
    | FedcareParameters
    | RetrainParameters
    | PipelineParameters
    | ExternalParameters
)
PARAMETERS: dict[Method, type[Parameters]] = {
    "auto": AutoParameters,
    "conda": CondaParameters,
    "fedcare": FedcareParameters,
    "retrain": RetrainParameters,
    "pipeline": PipelineParameters,
    "external": ExternalParameters,
}
