"""How fast a worker runs a model. The first preflight asks one to find out, and waits a little."""

import time
from dataclasses import asdict, dataclass
from typing import Literal

from sqlalchemy import select

from fedforget_server.core.backend import Backend
from fedforget_server.erasures import lifecycle
from fedforget_server.registry import datasets
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.datasets import Dataset
from fedforget_server.registry.tables.models import Model

Stage = Literal["asked", "begun", "done"]
PATIENCE: dict[str, float] = {"asked": 0.5, "begun": 20.0}  # seconds. No worker may be free
LOOK_EVERY = 0.05


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    building: float  # the model, once
    training: float  # for each record, by the recipe
    scoring: float  # for each record
    lockstep: float  # for as much compute as training on one record
    least_lockstep: float  # for the shortest plan
    is_fine_tuning: bool = False
    trains_only_its_head: bool = False


@dataclass(frozen=True)
class Subject:
    model: Model
    declared_start: Checkpoint | None
    holdout: Dataset | None


def known(model: Model) -> Pace | None:
    found = (model.pace or {}).get("found")
    return Pace(**found) if found else None


def ask_for(backend: Backend, model_name: str) -> None:
    def stage() -> str:
        with backend.read() as db:
            return str((get_model(db, model_name).pace or {}).get("stage"))

    if (first := stage()) == "done":
        return
    _note(backend, model_name, "asked")
    lifecycle.send(backend, lifecycle.WATCH, model_name, lifecycle.GPU_QUEUE)
    began = time.monotonic()
    while first != "asked" and time.monotonic() - began < PATIENCE.get(stage(), 0):
        time.sleep(LOOK_EVERY)


def begin(backend: Backend, model_name: str, *, unasked: bool = False) -> Subject | None:
    with backend.read() as db:
        model = get_model(db, model_name)
        if not unasked and (model.pace or {}).get("stage") != "asked":
            return None
        first = select(Checkpoint).filter_by(model_name=model_name, kind="registered")
        start = db.scalar(first.where(Checkpoint.blob_key.is_not(None)))
        holdout = datasets.by_name(db, model_name, "holdout").get(datasets.HOLDOUT)
    _note(backend, model_name, "begun")
    return Subject(model, start if model.clean_start else None, holdout)


def finish(backend: Backend, model_name: str, found: Pace | None) -> None:
    _note(backend, model_name, "done", found)


def _note(backend: Backend, model_name: str, stage: Stage, found: Pace | None = None) -> None:
    with backend.write(model_name) as db:
        get_model(db, model_name).pace = {"stage": stage, "found": found and asdict(found)}
