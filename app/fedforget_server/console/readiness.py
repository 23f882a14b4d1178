"""Whether a model has what an erasure with a conclusive verdict needs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy.orm import Session

from fedforget.protocol.api.drills import CheckOut
from fedforget.protocol.api.models import ModelOut
from fedforget.protocol.spec import listed
from fedforget_server.console.wording import on_screen
from fedforget_server.erasures.preflight import why_sites_may_not_train
from fedforget_server.erasures.reports.words import count_of, sentence_case
from fedforget_server.registry import clients, datasets
from fedforget_server.registry.models import get_model
from fedforget_server.sites.orders import remote_clients


@dataclass(frozen=True)
class Need:
    name: str
    is_met: bool
    finding: str


def needs_of(db: Session, model: ModelOut, drill: CheckOut | None) -> list[Need]:
    has_weights = model.head_checkpoint_id is not None
    return [
        Need("Weights", has_weights, "Uploaded." if has_weights else "Upload the initial ones."),
        Need(
            "Training history",
            model.rounds > 0,
            f"{count_of(model.rounds, 'round')} recorded.",
        ),
        *_sites(db, model),
        *_holdout(db, model),
        *_obstacles(db, model),
        _drill(drill),
    ]


def _holdout(db: Session, model: ModelOut) -> Iterator[Need]:
    if model.spec.has_personal_tensors:  # such a model is judged at its sites
        return
    if holdout := datasets.by_name(db, model.name, "holdout").get(datasets.HOLDOUT):
        yield Need("Hold-out", True, f"{count_of(holdout.records, 'record')}.")
    else:
        advice = "There is none. Upload records that no client trains on, for the audit to use."
        yield Need("Hold-out", False, advice)


def _obstacles(db: Session, model: ModelOut) -> Iterator[Need]:
    if not model.privacy and (why := why_sites_may_not_train(get_model(db, model.name))):
        yield Need("Privacy declared", False, f"{sentence_case(on_screen(why))}.")
    if model.open_run:
        yield Need("Free queue", False, "New jobs wait until the pipeline has finished its run.")


def _drill(drill: CheckOut | None) -> Need:
    if drill is None:
        return Need("Drill", False, "None has been run.")
    if drill.ready is None:
        return Need("Drill", False, "It has not ended yet.")
    counts = Counter[str](finding.status for finding in drill.findings)
    found = " and ".join(count_of(counts[status], status) for status in ("problem", "warning"))
    outcome = f"found {found}" if drill.state == "succeeded" else "could not be finished"
    return Need("Drill", drill.ready, f"That of {drill.created_at:%Y-%m-%d} {outcome}.")


def _sites(db: Session, model: ModelOut) -> Iterator[Need]:
    known = clients.of_model(db, model.name)
    staying = known.keys() - set(model.excluded_clients)
    hosted = staying & datasets.by_name(db, model.name, "client").keys()
    remote = staying & remote_clients(db, model.name) - hosted
    if len(staying) < 2:
        yield Need(
            "Sites", False, f"{count_of(len(staying), 'client')} not excluded, of two needed."
        )
    elif lacking := sorted(staying - hosted - remote):
        yield Need("Sites", False, f"No uploaded records and no agent for {listed(lacking)}.")
    else:
        yield Need("Sites", True, f"{len(hosted)} hosted, {len(remote)} remote.")
    if offline := sorted(name for name in remote if not known[name].is_online):
        yield Need("Agents online", False, f"Not heard from lately: {listed(offline)}.")
    elif remote:
        yield Need("Agents online", True, f"{len(remote)} of {len(remote)}.")
