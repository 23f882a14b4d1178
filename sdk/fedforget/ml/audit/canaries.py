"""Whether a model knows a leaving client's canaries better than decoys."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from fedforget.ml.audit import rules
from fedforget.ml.federation.context import JobContext
from fedforget.ml.measures.statistics import auc
from fedforget.ml.models import canaries
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights, flatten
from fedforget.protocol.findings import Check

# Of the way that training took the original. An edit that is aimed at canaries moves far less.
LEAST_DISTANCE = 0.2


@dataclass(frozen=True)
class Found:
    """The canaries of leaving clients that the original knows."""

    by_client: Mapping[str, Records]
    decoys: Records

    def checks(
        self, job: JobContext, models: Mapping[str, Weights], *, is_upload: bool
    ) -> Iterator[Check]:
        """They speak for a client's real records only where the result was trained anew."""
        judged = {name: weights for name, weights in models.items() if name != "reference"}
        score = job.network.score
        unseen = {name: score(weights, self.decoys).margins for name, weights in judged.items()}
        may_clear = is_upload and _is_far_from_the_original(job, models["result"])
        for client, own in self.by_client.items():
            scores = {n: auc(score(w, own).margins, unseen[n]) for n, w in judged.items()}
            check = rules.canary_check(client, scores)
            is_no_proof = check.outcome == "cleared" and not may_clear
            yield replace(check, outcome="reported") if is_no_proof else check


def find(job: JobContext) -> Found | None:
    network, leavers, key = job.network, job.federation.forget.clients, job.canary_key
    erased = job.federation.exclude.classes
    if not (key and leavers and (decoys := canaries.decoys(network, key, erased))):
        return None
    unseen = network.score(job.original, decoys).margins
    known: dict[str, Records] = {}
    for client in sorted(leavers):
        if own := canaries.planted(network, key, client, erased):
            score = auc(network.score(job.original, own).margins, unseen)
            known |= {client: own} if score.low > rules.CANARY_RULE.found_above else {}
    return Found(known, decoys) if known else None


def _is_far_from_the_original(job: JobContext, result: Weights) -> bool:
    names = job.network.parameter_names
    original = flatten(job.original, names)
    trained = original - flatten(job.declared_start, names) if job.declared_start else original
    return bool((flatten(result, names) - original).norm() > LEAST_DISTANCE * trained.norm())
