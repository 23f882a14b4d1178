"""What every method is held against: the original, and retrainings with the operator's recipe."""

from typing import Any

from benchmarks.federations import Case
from fedforget.ml.measures import statistics
from fedforget.ml.models.weights import Weights
from fedforget.protocol.scope import Scope

Row = dict[str, Any]


def scores(case: Case, weights: Weights, scope: Scope) -> Row:
    """In points, on test records that the service never had, of the classes that stay."""
    test = case.test[~case.test.has_label(scope.classes)]
    recalls = statistics.recalls(case.network.logits(weights, test), test.labels)
    return {
        "quality": case.quality(weights, test),
        "recalls": (100 * recalls.nan_to_num(0)).tolist(),
        "backdoor": case.backdoor_success(weights),
    }


def original(case: Case) -> Row:
    return scores(case, case.trained["weights"], Scope())


def retrained(case: Case, scenario: str, repeat: int) -> Row:
    result = case.retraining(scenario, repeat)
    return scores(case, result["weights"], case.scope(scenario)) | {"seconds": result["seconds"]}
