"""Finding out whether a model is ready for an erasure, while there is time to mend the answer."""

from collections.abc import Iterator

from fedforget.ml.federation.context import JobContext, Meter
from fedforget.ml.federation.rounds import Federation
from fedforget.ml.models.devices import best_device
from fedforget.ml.models.network import TRAINING_PASSES
from fedforget.protocol import orders
from fedforget.protocol.api.drills import Finding
from fedforget.protocol.marks import fingerprints
from fedforget.protocol.orders import Replayed
from fedforget.protocol.spec import listed, undeclared
from fedforget_server.core.backend import Backend
from fedforget_server.erasures.assignments import Drill, Lease, file_of
from fedforget_worker import assembly, given, replays, timing
from fedforget_worker.files import Files
from fedforget_worker.remote_sites import Dispatcher

# With fewer labels than the first, two models of equal quality seldom pass. The second is ample.
FEWEST_LABELS, AMPLE_LABELS = 150, 500
FEWEST_OF_MANY_LABELS, AMPLE_OF_MANY_LABELS = 20, 60  # records of many pixels or tokens
AMPLE_OF_A_CLASS = 30


def run(backend: Backend, lease: Lease) -> None:
    drill = Drill(backend, lease)
    with backend.blobs.workspace(drill.model.name) as space:
        files = Files(space, best_device(), drill.model)
        network, _ = assembly.build_network(drill, files)
        federation = assembly.federation_of(drill, files, Dispatcher(drill, files), network)
        findings = [*_sites(drill, federation), *_fixed_tensors(drill, files, federation)]
        findings += _holdout(drill, files, federation)
        drill.report_progress("replaying", 0.2)
        meter, found = Meter(federation), {}
        if not drill.model.privacy:
            found = replays.Replays(drill, files, federation).run(
                federation.retained_sizes, in_full=True
            )
        cost, fault = meter.read(), replays.recipe_fault(found)
    timing.measure(backend, drill.model.name, unasked=True)
    passes = cost.flops / max(TRAINING_PASSES * network.forward_flops, 1)
    drill.publish(
        [
            *findings,
            *_privacy(drill),
            *_data_files(drill, federation, found),
            _recipe(drill, found),
        ],
        "contradicted" if fault else "confirmed" if found else "not confirmed",
        cost.seconds / passes if passes > 1 else None,
    )


def _sites(drill: Drill, federation: Federation) -> Iterator[Finding]:
    answered, plan = len(federation.census), drill.plan
    if silent := sorted(federation.absent):
        yield Finding(
            topic="sites", status="problem", detail="The agent did not answer.", clients=silent
        )
    if lacking := sorted(plan.retained - plan.sites):
        detail = (
            "No uploaded data set and no agent, so its records cannot be found or retrained on."
        )
        is_fatal = not (federation.has_quorum or federation.privacy)
        yield Finding(
            topic="sites",
            status="problem" if is_fatal else "warning",
            detail=detail,
            clients=lacking,
        )
    if not plan.retained:
        yield Finding(topic="sites", status="problem", detail="The model has no client yet.")
    elif not (silent or lacking):
        yield Finding(topic="sites", status="ok", detail=f"All {answered} answered.")
    if small := sorted(federation.under_the_floor):
        detail = "So few records that it sends only ordinary rounds, which makes an erasure slower."
        yield Finding(topic="sites", status="warning", detail=detail, clients=small)


def _privacy(drill: Drill) -> Iterator[Finding]:
    if not drill.model.privacy and (why := drill.why_sites_may_not_train):
        yield Finding(topic="privacy", status="problem", detail=f"{why[0].upper()}{why[1:]}.")


def _fixed_tensors(drill: Drill, files: Files, federation: Federation) -> Iterator[Finding]:
    if drill.model.clean_start:
        return
    JobContext(federation, files.weights(file_of(drill.plan.original)), None).fresh("check")
    if names := undeclared(federation.ledger.kept, drill.model.data_free):
        detail = (
            f"No retraining replaces {listed(names)}, so no verdict can be passed. If they owe "
            "nothing to any client, declare that with data_free or clean_start."
        )
        yield Finding(topic="fixed-tensors", status="problem", detail=detail)


def _holdout(drill: Drill, files: Files, federation: Federation) -> Iterator[Finding]:
    spec, stored = drill.model.spec, drill.plan.holdout
    if spec.has_personal_tensors:
        return
    if stored is None:
        detail = "There is none, so quality is measured on training records, and no edit can pass."
        is_fatal = federation.privacy.differential_privacy or not federation.retained_sizes
        yield Finding(topic="hold-out", status="problem" if is_fatal else "warning", detail=detail)
        return
    records, people = files.records_and_people(stored.blob, federation.network.near)
    fewest, ample = (
        (FEWEST_OF_MANY_LABELS, AMPLE_OF_MANY_LABELS)
        if spec.has_many_labels
        else (FEWEST_LABELS, AMPLE_LABELS)
    )
    rarest = int(records.labels.bincount(minlength=spec.record_classes).min())
    marks = frozenset([*people, *fingerprints(drill.model.id_key, records.arrays())])
    answers = federation.ask(
        federation.census, lambda name: orders.Find(marks=federation.marks_for(name, marks)), {}
    )
    shared = {name: reply.summary.examples for name, reply in answers}
    if copies := sum(shared.values()):
        detail = f"Sites have {copies} record(s) that it has too, or whose person it has."
        is_chance = copies <= given.CHANCE_SHARE * len(records)
        sharing = sorted(name for name, count in shared.items() if count)
        yield Finding(
            topic="hold-out",
            status="warning" if is_chance else "problem",
            detail=detail,
            clients=sharing,
        )
    if len(records) < ample:
        detail = (
            f"It has {len(records)} records. With under {ample}, good results can be inconclusive."
        )
        yield Finding(
            topic="hold-out",
            status="problem" if len(records) < fewest else "warning",
            detail=detail,
        )
    elif spec.has_classes and rarest < AMPLE_OF_A_CLASS:
        detail = f"A class has only {rarest} records in it, so a loss on that class may not show."
        yield Finding(topic="hold-out", status="warning", detail=detail)
    elif not copies:
        yield Finding(
            topic="hold-out", status="ok", detail=f"{len(records)} records, and no site has any."
        )


def _data_files(
    drill: Drill, federation: Federation, found: dict[str, Replayed]
) -> Iterator[Finding]:
    if others := replays.on_other_files(found):
        detail = "Its records do not give its recorded update: this looks like the wrong data file."
        yield Finding(topic="data-file", status="problem", detail=detail, clients=others)
    changes = {n: given.change_in_size(drill.plan, n, own) for n, own in federation.census.items()}
    if far := sorted(name for name, change in changes.items() if change > given.USUAL_CHANGE):
        detail = "It has far more or fewer records than it trained on: perhaps the wrong data file."
        yield Finding(topic="data-file", status="problem", detail=detail, clients=far)


def _recipe(drill: Drill, found: dict[str, Replayed]) -> Finding:
    if not found:
        return Finding(
            topic="recipe", status="warning", detail="Not confirmed: no round could be replayed."
        )
    if (fault := replays.recipe_fault(found)) is None:
        return Finding(
            topic="recipe", status="ok", detail=f"Confirmed, by replays at {len(found)} site(s)."
        )
    is_harmless = fault.finding == "rate" or (
        fault.finding == "noise" and drill.model.privacy is not None
    )
    where = sorted(name for name, each in found.items() if each.finding == fault.finding)
    return Finding(
        topic="recipe",
        status="warning" if is_harmless else "problem",
        detail=replays.cause_of(fault),
        clients=where,
    )
