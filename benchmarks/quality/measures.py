"""What is measured of a model, in percent, and how far that is from retraining."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import mean

import torch

from benchmarks.federations import Case
from fedforget.ml.measures import statistics
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights

MOST_RECORDS = 2000
COLUMNS = {
    "retained": "R-Acc",
    "forgotten": "U-Acc",
    "test": "Test",
    "membership": "MIA",
    "backdoor": "Backdoor",
}
TOLERANCES = {"test": 1.0, "forgotten": 2.0, "backdoor": 2.0}

Scores = Mapping[str, float]


def _pooled(parts: Iterable[Records]) -> Records:
    held = [part for part in parts if part]
    every = Records.of(torch.cat([p.inputs for p in held]), torch.cat([p.labels for p in held]))
    return every.sample(MOST_RECORDS, seeded(0))


class Measures:
    def __init__(self, case: Case, scenario: str) -> None:
        self.case, scope = case, case.scope(scenario)
        forgotten = case.forgotten(scope)
        if case.poisoner in scope.clients:  # its poisoned records are the backdoor's column
            honest = torch.ones(len(forgotten[case.poisoner]), dtype=torch.bool)
            honest[case.poisoned_rows] = False
            forgotten[case.poisoner] = forgotten[case.poisoner][honest]
        self.forgotten = _pooled(forgotten.values())
        self.accuracy_on = {"retained": _pooled(case.retained(scope).values())}
        if case.poisoner in scope.named_clients:
            self.accuracy_on["backdoor"] = case.backdoor.probe(case.test[:MOST_RECORDS])

    def of(self, weights: Weights) -> dict[str, float]:
        case = self.case
        scores = {name: case.accuracy(weights, own) for name, own in self.accuracy_on.items()}
        margins = {}
        for name, records in {"test": case.test, "forgotten": self.forgotten}.items():
            logits = case.network.logits(weights, records)
            scores[name] = 100 * float(statistics.is_right(logits, records.labels).float().mean())
            margins[name] = statistics.margins(logits, records.labels).nan_to_num(0)
        # The loss attack's AUC, against unseen records of the same class.
        places = [
            statistics.percentiles(
                margins["forgotten"][self.forgotten.labels == label],
                margins["test"][case.test.labels == label].sort().values,
            )
            for label in self.forgotten.labels.unique()
        ]
        return scores | {"membership": 100 * float(torch.cat(places).mean())}


def gap(scores: Scores, retrainings: Sequence[Scores]) -> float:
    """The mean distance to the retrainings' mean, over the columns that were measured."""
    measured = COLUMNS.keys() & scores.keys()
    return mean(abs(scores[name] - mean(r[name] for r in retrainings)) for name in measured)


def is_close(column: str, value: float, retrainings: Sequence[Scores]) -> bool:
    """Within the column's tolerance or the retrainings' range, whichever is wider."""
    theirs = [scores[column] for scores in retrainings]
    above = value - mean(theirs)
    allowed = max(TOLERANCES[column], max(theirs) - min(theirs))
    return (above if column == "backdoor" else abs(above)) <= allowed


def lands(scores: Scores, retrainings: Sequence[Scores]) -> bool:
    return all(is_close(name, scores[name], retrainings) for name in TOLERANCES if name in scores)
