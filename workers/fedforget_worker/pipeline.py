"""A worker's two parts in a retraining by the operator's pipeline: its start, and its result."""

from dataclasses import replace

from fedforget.ml.federation.context import JobContext, Unlearned
from fedforget.ml.models.weights import as_registered
from fedforget.ml.unlearning import Method
from fedforget.protocol import assumptions
from fedforget.protocol.findings import Assumption
from fedforget.protocol.parameters import PipelineParameters
from fedforget_server.erasures.assignments import Assignment, Opening
from fedforget_worker.files import Files

SPENDS_PRIVACY = "Retraining spends the privacy budget again, on top of what training spent."


def needs_a_run(assignment: Assignment) -> bool:
    is_finished = assignment.run or (assignment.start and assignment.start.is_finished)
    return isinstance(assignment.parameters, PipelineParameters) and not is_finished


def open_run(assignment: Assignment, files: Files, job: JobContext) -> None:
    assert isinstance(assignment.parameters, PipelineParameters)
    with job.federation.aside() as ledger:
        weights = as_registered(job.untrained("pipeline"), job.network.exchanged)
    opening = Opening(
        start=assignment.start.checkpoint if assignment.start else None,
        weights=files.stage(weights),
        kept=sorted(ledger.kept),
        retained={name: census.retained for name, census in job.federation.census.items()},
        rounds=assignment.parameters.rounds,
    )
    assignment.open_run(opening)


def result_of(assignment: Assignment, files: Files) -> Method:
    run, (blob, withheld) = assignment.run, assignment.result_of_the_run()
    assert run

    def from_the_pipeline(job: JobContext) -> Unlearned:
        ledger = job.federation.ledger
        ledger.kept |= set(run.kept)
        if run.start_id:
            ledger.sources.add("start")
        for client in run.clients:
            ledger.note_use(client, withheld.at(client))
        step = {
            "step": "pipeline",
            "start": run.start_id or "fresh weights",
            "rounds": run.rounds_done,
            "rounds_due": run.rounds_due,
            "rounds_taken_on_trust": run.trusted_rounds,
        }
        return Unlearned(files.weights(blob), [step])

    return from_the_pipeline


def assumption_of(assignment: Assignment) -> Assumption:
    run, assumed = assignment.run, assumptions.PIPELINE
    assert run
    doubts = []
    if run.trusted_rounds:
        doubts.append(f"{run.trusted_rounds} round(s) skipped that check, on the operator's word.")
    if run.rounds_done < run.rounds_due:
        doubts.append(f"It stopped after {run.rounds_done} of {run.rounds_due} rounds.")
    return (
        replace(assumed, status="untested", note=" ".join([assumed.note, *doubts]))
        if doubts
        else assumed
    )
