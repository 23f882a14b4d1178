"""Noticing, unasked, that training has brought erased data back.

A promoted request keeps its *signs*: a class's recall on the hold-out, and each probe that its
result did not match. A worker measures them on each new head.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.erasures.lookup import WITH_EXCLUSIONS, record_event
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import datasets
from fedforget_server.registry.checkpoints import get_head
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.datasets import Dataset
from fedforget_server.registry.tables.models import Model

Sign = dict[str, Any]  # {"class": index}, or {"probe": name, "above": the rate that counts}


@dataclass(frozen=True)
class Watch:
    model: Model
    head: Checkpoint
    holdout: Dataset | None
    probes: dict[str, Dataset]
    signs: dict[str, list[Sign]]  # by request


def signs_of(model: Model, request: UnlearnRequest, work: dict[str, Any]) -> list[Sign]:
    """What the result itself still showed cannot come back, so it is no sign."""
    checks = [check for check in work["checks"] if check["subject_kind"] != "start"]

    def is_found(check: dict[str, Any]) -> bool:
        return bool(check["scores"]["result"]["low"] > check["rule"]["found_above"])

    signs: list[Sign] = [
        {"probe": check["subject"], "above": check["rule"]["found_above"]}
        for check in checks
        if check["test"] == "probe" and not is_found(check)
    ]
    shown = {c["subject"] for c in checks if c["test"] == "class-recall" and is_found(c)}
    return signs + [{"class": n} for n in request.classes if model.classes[n] not in shown]


def models_to_watch(db: Session) -> list[str]:
    has_signs = select(UnlearnRequest.model_name).where(UnlearnRequest.signs.is_not(None))
    has_moved = Model.head_checkpoint_id.is_distinct_from(Model.watched_checkpoint_id)
    return list(db.scalars(select(Model.name).where(has_moved, Model.name.in_(has_signs))))


def _watched(db: Session, model_name: str) -> list[UnlearnRequest]:
    query = select(UnlearnRequest).filter_by(model_name=model_name)
    query = query.options(WITH_EXCLUSIONS, undefer(UnlearnRequest.signs))
    return list(db.scalars(query.where(UnlearnRequest.signs.is_not(None))))


def next_watch(backend: Backend, model_name: str) -> Watch | None:
    with backend.read() as db:
        model = get_model(db, model_name)
        if model.watched_checkpoint_id == model.head_checkpoint_id:
            return None
        # A readmitted client may teach again what it taught before.
        signs = {r.id: r.signs or [] for r in _watched(db, model_name) if r.scope}
        holdout = datasets.by_name(db, model_name, "holdout").get(datasets.HOLDOUT)
        probes = datasets.by_name(db, model_name, "probe")
        return Watch(model, get_head(db, model), holdout, probes, signs)


def note(backend: Backend, watch: Watch, relearned: Collection[str] | None) -> None:
    """`relearned` are the requests whose signs the head shows; None if it could not be measured."""
    with backend.write(watch.model.name) as db:
        get_model(db, watch.model.name).watched_checkpoint_id = watch.head.id
        if relearned is None:
            log.record(db, log.SERVICE, "model.watch-failed", model=watch.model.name)
            return
        for request in _watched(db, watch.model.name):
            if request.id not in relearned:
                request.relearned_at = None
            elif request.relearned_at is None:
                request.relearned_at = now()
                record_event(
                    db, log.SERVICE, "request.relearned", request, checkpoint=watch.head.id
                )
