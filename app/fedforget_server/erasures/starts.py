"""Where retraining starts: the latest checkpoint that never saw any data that has to stay out."""

from dataclasses import dataclass

from sqlalchemy.orm import Session

from fedforget.protocol.assumptions import (
    CLEAN_START,
    PIPELINE,
    RECORDED_ROUNDS,
    REMOTE_SITES,
    data_free,
)
from fedforget.protocol.findings import Assumption
from fedforget.protocol.provenance import Provenance
from fedforget_server.erasures import lookup
from fedforget_server.erasures.planning import PENDING_RESULTS_TRIED, Plan
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry.checkpoints import get_checkpoint
from fedforget_server.registry.provenance import Lineage
from fedforget_server.registry.tables.checkpoints import Checkpoint


@dataclass(frozen=True)
class StartingPoint:
    checkpoint: Checkpoint
    provenance: Provenance
    is_finished: bool  # it already is what retraining would make
    assumptions: list[Assumption]


def at(db: Session, plan: Plan, checkpoint_id: str) -> StartingPoint:
    strict = Lineage(db, plan.model, trust_acknowledgements=False)
    return _starting_at(strict, get_checkpoint(db, checkpoint_id), is_finished=False)


def _starting_at(strict: Lineage, checkpoint: Checkpoint, *, is_finished: bool) -> StartingPoint:
    assumptions = _assumptions(strict, checkpoint.id)
    return StartingPoint(checkpoint, strict.of(checkpoint.id), is_finished, assumptions)


def find(db: Session, plan: Plan, request: UnlearnRequest) -> StartingPoint | None:
    """None if retraining has to begin from fresh weights."""
    lineage = Lineage(db, plan.model)
    strict = Lineage(db, plan.model, trust_acknowledgements=False)

    def is_clean(checkpoint_id: str) -> bool:
        return (
            lineage.exposure(checkpoint_id, plan.exclude) == "never"
            and strict.exposure(checkpoint_id, plan.forget) == "never"
            and not lineage.cancelled_but_left_out(
                map(lineage.step, lineage.ancestors([checkpoint_id]))
            )
        )

    original = plan.original
    has_been_trained = original.kind != "registered"
    if has_been_trained and strict.exposure(original.id, plan.forget) == "never":
        return _starting_at(strict, original, is_finished=True)
    if request.method not in {"auto", "retrain", "pipeline"}:
        return None
    for result in _like_results(db, lineage, plan, request):
        if is_clean(result.id):
            return _starting_at(strict, result, is_finished=True)
    for checkpoint_id in filter(is_clean, lineage.line(original.id)):
        if not (checkpoint := get_checkpoint(db, checkpoint_id)).purged:
            return _starting_at(strict, checkpoint, is_finished=False)
    return None


def _like_results(
    db: Session, lineage: Lineage, plan: Plan, request: UnlearnRequest
) -> list[Checkpoint]:
    """Other requests' results that passed, by the same method, from today's head and data."""
    alike = [
        other.job
        for other in reversed(lookup.unpromoted(db, plan.model.name))
        if other.job.verdict == "passed"
        and (other.method, other.parameters) == (request.method, request.parameters)
    ]
    versions = {name: dataset.sha256 for name, dataset in plan.hosted.items()}
    results = []
    for job in list(dict.fromkeys(alike))[:PENDING_RESULTS_TRIED]:
        result = get_checkpoint(db, job.checkpoint_id or "")
        is_current = result.parent_id == plan.original.id and not result.purged
        was_whole = not (job.work or {})["sites"]["absent"]
        if is_current and was_whole and lineage.step(result.id).data == versions:
            results.append(result)
    return results


def _assumptions(lineage: Lineage, checkpoint_id: str) -> list[Assumption]:
    steps = {each: lineage.step(each) for each in lineage.ancestors([checkpoint_id])}
    kinds = {each: lineage.kind(each) for each in steps}
    assumptions = [CLEAN_START] if "registered" in kinds.values() else []
    if "round" in kinds.values():
        assumptions.append(RECORDED_ROUNDS)
    jobs = [step for each, step in steps.items() if kinds[each] == "unlearned"]
    if any(step.by_pipeline for step in jobs):
        assumptions.append(PIPELINE)
    if any(set(step.clients) - step.data.keys() for step in jobs if not step.by_pipeline):
        assumptions.append(REMOTE_SITES)
    if kept := sorted({name for step in jobs for name in step.kept}):
        assumptions.append(data_free(kept))
    return assumptions
