"""From an assignment to the model, sites and data that its job runs on."""

from collections.abc import Mapping
from functools import cache, partial

import torch

from fedforget.ml.federation.context import JobContext, Start, split_holdout
from fedforget.ml.federation.rounds import Federation, RecordedRound
from fedforget.ml.federation.sites.base import Site
from fedforget.ml.models.network import Network, allowed_architectures
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.ml.unlearning import Unlearning
from fedforget.protocol.marks import fingerprints
from fedforget_server.erasures.assignments import Assignment, file_of
from fedforget_worker.cache import StoredCache
from fedforget_worker.files import Files
from fedforget_worker.given import assumptions_of
from fedforget_worker.progress import ProgressReporter
from fedforget_worker.remote_sites import Dispatcher, RemoteSite

# Models whose code this process has checked, by key. It cannot change until the process ends.
_verified: set[str] = set()


def build_network(assignment: Assignment, files: Files) -> tuple[Network, bool]:
    """The model's code, and whether there was a fingerprint to check it against."""
    model = assignment.model
    network = Network(model.spec, files.device, allowed_architectures())
    if assignment.memory_failures:
        network.most_at_once = max(2, model.spec.training.batch_size >> assignment.memory_failures)
    known = None if model.id_key in _verified else assignment.fingerprinted
    if known and known.fingerprint:
        network.check_fingerprint(files.weights(file_of(known)), known.fingerprint)
        _verified.add(model.id_key)
    return network, model.id_key in _verified


def assemble(
    assignment: Assignment,
    files: Files,
    dispatcher: Dispatcher,
    network: Network,
    original: Weights,
) -> Unlearning:
    plan, key = assignment.plan, assignment.model.id_key
    holdout = files.records(plan.holdout.blob, network.near) if plan.holdout else None
    probes = {name: files.records(probe.blob) for name, probe in sorted(assignment.probes.items())}

    @cache
    def unseen() -> frozenset[str]:
        sets = filter(None, [holdout, *probes.values()])
        return frozenset(mark for records in sets for mark in fingerprints(key, records.arrays()))

    federation = Federation(
        network,
        _sites(assignment, files, dispatcher, network),
        plan.members,
        plan.forget,
        plan.exclude,
        [RecordedRound(past.clients, past.lr) for past in plan.rounds],
        assignment.parameters.quorum,
        erased=plan.untouchable,
        excluded_now=assignment.excluded_now,
        trained_on={name: client.examples for name, client in plan.clients.items()},
        unseen=unseen,
        absent=dispatcher.absent,
    )
    assignment.unknown_marks = {
        name: census.unknown_marks
        for name, census in federation.census.items()
        if name not in plan.hosted
    }
    parts = split_holdout(holdout)
    tuning, audited = (_without(copies_in(federation), key, part) for part in parts)
    left_out = len(holdout or ()) - len(tuning or ()) - len(audited or ())
    has_history = plan.forget.is_whole_clients and plan.sums.keys() == plan.forget.clients
    declared = assignment.declared_start
    job = JobContext(
        federation,
        original,
        tuning,
        seed=assignment.parameters.seed,
        follows_an_erasure=plan.original.kind == "unlearned",
        start=_start(assignment, files),
        declared_start=files.weights(file_of(declared)) if declared else None,
        data_free=plan.model.data_free,
        history=partial(files.history, plan) if has_history else None,
        cache=StoredCache(assignment, files),
        report=ProgressReporter(assignment),
    )
    given = list(assumptions_of(assignment, federation, left_out if holdout else None))
    return Unlearning(job, assignment.parameters, audited, probes, given, plan.model.classes)


def copies_in(federation: Federation) -> set[str]:
    """The fingerprints of records to forget that the hold-out or a probe has too."""
    return {mark for census in federation.census.values() for mark in census.copies}


def _without(copies: set[str], key: str, records: Records | None) -> Records | None:
    """Copies would make the data to forget look like data that the model never saw."""
    if not (copies and records):
        return records
    stays = [mark not in copies for mark in fingerprints(key, records.arrays())]
    return records[torch.tensor(stays)] or None


def _sites(
    assignment: Assignment, files: Files, dispatcher: Dispatcher, network: Network
) -> Mapping[str, Site]:
    plan = assignment.plan
    wanted = plan.retained | plan.forget.named_clients
    sites: dict[str, Site] = {name: RemoteSite(dispatcher, name) for name in plan.remote & wanted}
    for name in plan.hosted.keys() & wanted:
        sites[name] = files.hosted_site(plan.hosted[name].blob, network, plan.model.id_key)
    return sites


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
