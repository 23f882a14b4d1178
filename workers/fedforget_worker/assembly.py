"""From a plan to the model, sites and data that a job runs on."""

from sqlalchemy import select
from sqlalchemy.orm import undefer

from fedforget.errors import FedforgetError
from fedforget.ml.federation.context import JobContext, split_holdout
from fedforget.ml.federation.rounds import Federation, RecordedRound
from fedforget.ml.federation.sites.base import Site
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.models.network import Network, allowed_architectures
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.protocol.parameters import Parameters
from fedforget.protocol.scope import hash_record_id
from fedforget_server.erasures import standing
from fedforget_server.erasures.lookup import get_request
from fedforget_server.registry import datasets
from fedforget_server.registry.checkpoints import file_of
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_worker.files import JobFiles
from fedforget_worker.progress import ProgressReporter
from fedforget_worker.remote_sites import Dispatcher, RemoteSite

# Models whose code this process has checked. It cannot change until the process ends.
_verified: set[str] = set()


def build_network(files: JobFiles) -> tuple[Network, bool]:
    """The model's code, and whether there was a fingerprint to check it against."""
    model = files.plan.model
    network = Network(model.spec, files.device, allowed_architectures())
    if model.name not in _verified:
        known = select(Checkpoint).filter_by(model_name=model.name)
        known = known.where(Checkpoint.fingerprint.is_not(None)).order_by(Checkpoint.position)
        with files.backend.read() as db:
            checkpoint = db.scalar(known.options(undefer(Checkpoint.fingerprint)).limit(1))
        if checkpoint and checkpoint.fingerprint:
            network.check_fingerprint(files.weights(file_of(checkpoint)), checkpoint.fingerprint)
            _verified.add(model.name)
    return network, model.name in _verified


def build_jobs(
    files: JobFiles,
    network: Network,
    original: Weights,
    parameters: Parameters,
    progress: ProgressReporter,
) -> tuple[JobContext, Records | None]:
    """The job as a method sees it, and the part of the hold-out that only the audit sees."""
    plan = files.plan
    federation = Federation(
        network,
        _sites(files, network, Dispatcher(files, progress, parameters.site_deadline)),
        plan.members,
        plan.forget,
        plan.exclude,
        [RecordedRound(past.clients, past.lr) for past in plan.rounds],
        parameters.quorum,
    )
    holdout = files.records(plan.holdout.blob, network.near)[0] if plan.holdout else None
    tuning, audited = split_holdout(holdout)
    has_history = plan.forget.is_whole_clients and plan.sums.keys() == plan.forget.clients
    job = JobContext(
        federation,
        original,
        tuning,
        seed=parameters.seed,
        follows_an_erasure=plan.start.kind == "unlearned",
        clean_start=files.weights(file_of(_registered(files))) if plan.model.clean_start else None,
        history=files.history if has_history else None,
        cache=files,
        report=progress.report,
    )
    return job, audited


def _sites(files: JobFiles, network: Network, dispatcher: Dispatcher) -> dict[str, Site]:
    plan = files.plan
    wanted = plan.retained | plan.forget.named_clients
    sites: dict[str, Site] = {name: RemoteSite(dispatcher, name) for name in plan.remote & wanted}
    for name in plan.hosted.keys() & wanted:
        records, ids = files.records(plan.hosted[name].blob, network.near)
        sites[name] = LocalSite(network, records, ids, plan.model.id_key)
    return sites


def _registered(files: JobFiles) -> Checkpoint:
    query = select(Checkpoint).filter_by(model_name=files.plan.model.name, kind="registered")
    with files.backend.read() as db:
        return db.scalars(query).one()


def load_probes(files: JobFiles) -> dict[str, Records]:
    with files.backend.read() as db:
        probes = datasets.by_name(db, files.plan.model.name, "probe")
    return {name: files.records(probe.blob)[0] for name, probe in sorted(probes.items())}


def check_ids_exist(files: JobFiles, federation: Federation, request_id: str) -> None:
    """Only now can a remote site be asked. Records that an earlier request named may be gone."""
    model = files.plan.model
    with files.backend.read() as db:
        request = get_request(db, request_id)
        if request.granularity != "instance" or request.secrets is None:
            return
        [client], ids = request.clients, request.secrets.scope["ids"]
        in_force = standing.requests_in_force(db, model.name)
        earlier = [r for r in in_force if r.position < request.position and r.job.checkpoint_id]
        known = standing.combined_scope(earlier).at(client).records
    census = federation.census.get(client)
    unknown = set(census.unknown_records if census else ()) - known
    if unmatched := [name for name in ids if hash_record_id(model.id_key, name) in unknown]:
        with files.backend.write() as db:
            files.lease.job(db)
            if secrets := get_request(db, request_id).secrets:
                secrets.unmatched_ids = unmatched  # where a purge finds them, unlike the error
        raise FedforgetError(f'{len(unmatched)} of the ids match no record at site "{client}".')
