"""From an assignment to the model, sites and data that its job runs on."""

from dataclasses import replace
from functools import cache, partial

import torch

from fedforget.ml.federation.context import JobContext, Start, split_holdout
from fedforget.ml.federation.rounds import Federation, RecordedRound
from fedforget.ml.federation.sites.base import Site
from fedforget.ml.models.network import Network, allowed_architectures
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.ml.unlearning import Unlearning
from fedforget.protocol.marks import FINGERPRINT, SUBJECT, fingerprints
from fedforget.protocol.spec import Privacy
from fedforget_server.erasures.assignments import Assignment, LeasedJob, Model, file_of
from fedforget_worker.cache import StoredCache
from fedforget_worker.files import Files
from fedforget_worker.given import assumptions_of
from fedforget_worker.hosted_sites import HostedSites
from fedforget_worker.progress import ProgressReporter
from fedforget_worker.remote_sites import Dispatcher, RemoteSite

# Models whose code this process has checked, by key. It cannot change until the process ends.
_verified: set[str] = set()


def build_network(assignment: LeasedJob, files: Files) -> tuple[Network, bool]:
    """The model's code, and whether there was a fingerprint to check it against."""
    model = assignment.model
    network = Network(model.spec, files.device, allowed_architectures(), files.stored_once)
    if assignment.memory_failures:
        network.most_at_once = max(2, model.spec.training.batch_size >> assignment.memory_failures)
    known = None if model.id_key in _verified else assignment.fingerprinted
    if known and known.fingerprint:
        network.check_fingerprint(files.weights(file_of(known)), known.fingerprint)
        _verified.add(model.id_key)
    return network, model.id_key in _verified


def federation_of(
    job: LeasedJob, files: Files, dispatcher: Dispatcher, network: Network
) -> Federation:
    plan = job.plan
    wanted = plan.retained | plan.forget.named_clients
    remote = plan.remote & wanted - plan.hosted.keys()
    sites: dict[str, Site] = {name: RemoteSite(dispatcher, name) for name in remote}
    hosted = HostedSites(job, files, dispatcher, network, plan.hosted.keys() & wanted)
    sites |= hosted.sites
    return Federation(
        network,
        sites,
        plan.members,
        plan.forget,
        plan.exclude,
        [RecordedRound(past.clients, past.lr) for past in plan.rounds],
        erased=plan.untouchable,
        trained_on={name: client.examples for name, client in plan.clients.items()},
        remote=remote,
        spread=hosted.are_local_steps_quicker(),
        privacy=_privacy_of(plan.model),
        absent=dispatcher.absent,
        asked=dispatcher.asked,
    )


def _privacy_of(model: Model) -> Privacy:
    """Until the operator has said either way, a sign of private training counts as such."""
    if model.privacy is None:
        return Privacy(secure_aggregation=bool(model.privacy_sign))
    return model.privacy


def assemble(
    assignment: Assignment,
    files: Files,
    dispatcher: Dispatcher,
    network: Network,
    original: Weights,
) -> Unlearning:
    plan, key, parameters = assignment.plan, assignment.model.id_key, assignment.parameters
    holdout, people = (
        files.records_and_people(plan.holdout.blob, network.near) if plan.holdout else (None, [])
    )
    probes = {name: files.records(probe.blob) for name, probe in sorted(assignment.probes.items())}
    declared = (
        files.weights(file_of(assignment.declared_start)) if assignment.declared_start else None
    )

    @cache
    def unseen() -> frozenset[str]:
        sets = filter(None, [holdout, *probes.values()])
        return frozenset(people).union(*(fingerprints(key, records.arrays()) for records in sets))

    named = {client for request in assignment.batch for client in request.clients}
    federation = replace(
        federation_of(assignment, files, dispatcher, network),
        quorum=parameters.quorum,
        excluded_now=assignment.excluded_now,
        unseen=unseen,
        known_to_leavers=declared,
        trusted_leavers=named if parameters.send_to_leaver else (),
    )
    assignment.unknown_marks = {
        name: census.unknown_marks
        for name, census in federation.census.items()
        if name not in plan.hosted
    }
    parts = split_holdout(holdout, people)
    tuning, audited = (_without(_overlap(federation), key, people, part) for part in parts)
    left_out = len(holdout or ()) - len(tuning or ()) - len(audited or ())
    if network.spec.has_personal_tensors:  # a hold-out is no site, and has none of its own
        holdout = tuning = audited = None
    has_history = plan.forget.is_whole_clients and plan.sums.keys() == plan.forget.clients
    job = JobContext(
        federation,
        original,
        tuning,
        seed=parameters.seed,
        start=_start(assignment, files),
        declared_start=declared,
        data_free=plan.model.data_free,
        canary_key=key if any(plan.clients[n].has_canaries for n in plan.forget.clients) else None,
        history=partial(files.history, plan) if has_history else None,
        cache=StoredCache(assignment, files),
        report=ProgressReporter(assignment),
    )
    given = list(assumptions_of(assignment, federation, left_out if holdout else None))
    return Unlearning(job, parameters, audited, probes, given, plan.model.classes)


def _overlap(federation: Federation) -> set[str]:
    """The marks of records to forget, and of their people, that the hold-out or a probe has too."""
    named = (mark for own in federation.forget.records.values() for mark in own)
    people = {mark for mark in named if mark.startswith(SUBJECT)}
    return people.union(*(census.copies for census in federation.census.values()))


def copies_in(federation: Federation) -> list[str]:
    return sorted(mark for mark in _overlap(federation) if mark.startswith(FINGERPRINT))


def _without(
    marks: set[str], key: str, people: list[str], records: Records | None
) -> Records | None:
    """They would make the data to forget look like data that the model never saw."""
    if not (marks and records):
        return records
    stays = torch.tensor([mark not in marks for mark in fingerprints(key, records.arrays())])
    if people:
        stays &= torch.tensor([people[row] not in marks for row in records.rows.tolist()])
    return records[stays] or None


def _start(assignment: Assignment, files: Files) -> Start | None:
    if (found := assignment.start) is None:
        return None
    last_round = found.checkpoint.last_round
    return Start(
        files.weights(file_of(found.checkpoint)),
        found.provenance,
        sum(past.position <= last_round for past in assignment.plan.rounds),
        found.is_finished,
        found.assumptions,
    )
