"""Whether a model knows a leaving client's canaries better than decoys."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from torch import Tensor

from fedforget.ml.audit import rules
from fedforget.ml.federation.context import JobContext
from fedforget.ml.measures import statistics
from fedforget.ml.models import canaries
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights, flatten
from fedforget.protocol.findings import Check, Estimate

# Of the way that training took the original. An edit that is aimed at canaries moves far less.
LEAST_DISTANCE = 0.2


def checks(job: JobContext, models: Mapping[str, Weights], *, is_upload: bool) -> Iterator[Check]:
    """For each leaving client whose canaries the original knows. Most have planted none.

    They speak for a client's real records only where the result was trained anew.
    """
    network, federation, key = job.network, job.federation, job.canary_key
    erased = federation.exclude.classes
    if not (
        key and federation.forget.clients and (decoys := canaries.decoys(network, key, erased))
    ):
        return

    @cache
    def unseen(model: str) -> Tensor:
        return network.score(models[model], decoys).margins

    def known(model: str, own: Records) -> Estimate:
        return statistics.auc(network.score(models[model], own).margins, unseen(model))

    for client in sorted(federation.forget.clients):
        own = canaries.planted(network, key, client, erased)
        if not own or known("original", own).low <= rules.CANARY_RULE.found_above:
            continue
        scores = {name: known(name, own) for name in models if name != "reference"}
        check = rules.canary_check(client, scores)
        may_clear = is_upload and _is_far_from_the_original(job, models["result"])
        yield (
            replace(check, outcome="reported")
            if check.outcome == "cleared" and not may_clear
            else check
        )


def _is_far_from_the_original(job: JobContext, result: Weights) -> bool:
    names = job.network.parameter_names
    original = flatten(job.original, names)
    trained = original - flatten(job.declared_start, names) if job.declared_start else original
    return bool((flatten(result, names) - original).norm() > LEAST_DISTANCE * trained.norm())
