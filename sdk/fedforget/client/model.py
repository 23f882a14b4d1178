"""One registered model: recording its training, and asking it to forget."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python
lazy from safetensors.torch import load
lazy from torch import Tensor

from fedforget.client.progress import progress_bar
from fedforget.client.request import Filing, Request
from fedforget.client.transport import Transport, path_of
from fedforget.errors import FedforgetError, UnreachableError
from fedforget.protocol.api.drills import CheckOut
from fedforget.protocol.api.models import (
    CheckpointOut,
    ClientOut,
    DatasetOut,
    ModelOut,
    PrivacySign,
    RoundOut,
    Schedule,
)
from fedforget.protocol.api.requests import (
    FINISHED,
    MOST_FILED_AT_ONCE,
    ManyOut,
    Preflight,
    UnlearnRequestIn,
    UnlearnRequestOut,
)
from fedforget.protocol.intervals import seconds_in
lazy from fedforget.checkpoints.reading import WeightsLike
lazy from fedforget.client import tensors
lazy from fedforget.ml.models.network import Network
lazy from fedforget.ml.models.personal import personalised
lazy from fedforget.ml.models.records import Records

UPLOADS_AT_ONCE = 3


def _as_plain(value: Any) -> Any:
    """Arrays, tensors and ranges."""
    return value.tolist() if hasattr(value, "tolist") else list(value)


class Model:
    """`head` and `run` are what this handle last recorded or read: the next round's defaults."""

    def __init__(self, transport: Transport, info: ModelOut) -> None:
        self._transport, self.info = transport, info
        self.name, self.head, self.run = info.name, info.head_checkpoint_id, info.run

    def _path(self, *parts: object) -> str:
        return path_of("models", self.name, *parts)

    def refresh(self) -> Model:
        self.info = self.fetch_info()
        self.head, self.run = self.info.head_checkpoint_id, self.info.run
        return self

    def fetch_info(self) -> ModelOut:
        """The model as it is now. Unlike `refresh`, this leaves the handle's defaults alone."""
        return ModelOut.model_validate(self._transport.call("GET", self._path()))

    def read_checkpoint(self, checkpoint_id: str) -> dict[str, Tensor]:
        """As a state dict, in the model's own order."""
        return self.state_dict_of(path_of("checkpoints", checkpoint_id, "file"), frozen=False)

    def state_dict_of(self, path: str, **query: Any) -> dict[str, Tensor]:
        """The exchanged tensors at this URL, with the others, which a handle fetches once."""

        weights = load(self._transport.read(path, **query)) | self._stored_once
        return {s.name: weights[s.tied_to or s.name] for s in self.info.spec.manifest}

    @cached_property
    def _stored_once(self) -> dict[str, Tensor]:

        return (
            load(self._transport.read(self._path("frozen"))) if self.info.spec.stored_once else {}
        )

    def download_head(self, path: str | Path, *, frozen: bool = True) -> Path:
        """The weights to train on from, as after a promotion. The next round is built on them."""
        where = path_of("checkpoints", self.refresh().head, "file")
        return self._transport.download(where, Path(path), frozen=frozen)

    def personalise(self, weights: WeightsLike, inputs: Any, labels: Any) -> dict[str, Tensor]:
        """A site's own state dict: `weights`, with personal tensors fitted to its records, here.

        It is what an audit measures. The model's code is imported, and no record is sent.
        """

        spec = self.info.spec
        own_code = [spec.architecture, spec.task, spec.training.augment or ""]
        network = Network(spec, allowed=own_code, stored_once=lambda: self._stored_once)
        records = Records.for_model(spec, *tensors.inputs_and_labels(spec, inputs, labels))
        fitted = self._stored_once | personalised(
            network, tensors.plain_weights(weights, spec.manifest), records
        )
        return {each.name: fitted[each.tied_to or each.name].cpu() for each in spec.manifest}

    def record_round(
        self,
        number: int,
        updates: Mapping[str, tuple[WeightsLike, float]] | None = None,
        result: WeightsLike | None = None,
        *,
        clients: Mapping[str, float] | None = None,
        base: str | None = None,
        run: str | None = None,
        lr: float | None = None,
        deltas: bool = False,
        trust_base: bool = False,
        privacy_sign: PrivacySign | None = None,
    ) -> RoundOut:
        """Record a round, all or nothing. It is safe to call again with the same arguments.

        `updates` holds each client's trained weights (with `deltas`, its change to the weights)
        and its number of examples. `result` defaults to their weighted average. Where there are no
        updates, as under secure aggregation, `clients` has each one's number of examples.

        Weights that look trained from those which a promotion replaced are refused, unless
        `trust_base` vouches for them.
        """
        slot = {"base": base or self.head, "run": run or self.run}
        taking_part = {
            str(name): update for name, update in (updates or {}).items() if update[1] != 0
        }
        path, kind = self._path("rounds", number), "delta" if deltas else "weights"
        staging = {**slot, "trust_base": trust_base or None}

        def upload(name: str) -> None:
            weights, examples = taking_part[name]
            content, where = self._encode(weights, are_deltas=deltas), path_of("updates", name)
            self._transport.upload(
                "PUT", path + where, content, examples=float(examples), kind=kind, **staging
            )

        try:
            with (
                progress_bar(f"Recording round {number}", len(taking_part)) as show,
                ThreadPoolExecutor(UPLOADS_AT_ONCE) as pool,
            ):
                for done, _ in enumerate(pool.map(upload, taking_part), 1):
                    show(done)
            if result is not None:
                self._transport.upload("PUT", f"{path}/result", self._encode(result), **staging)
            body: dict[str, Any] = {
                **slot,
                "clients": list(taking_part),
                "lr": lr,
                "privacy_sign": privacy_sign,
            }
            if clients and not taking_part:
                body["examples"] = {str(name): float(count) for name, count in clients.items()}
            recorded = RoundOut.model_validate(self._transport.call("PUT", path, body))
        except UnreachableError:
            raise
        except FedforgetError:
            with contextlib.suppress(FedforgetError):
                self._transport.call("DELETE", path, **slot)
            raise
        if slot["base"] == recorded.base_id:  # not so when an old round is sent again
            self.head, self.run = recorded.result_id, recorded.run
        return recorded

    def _encode(self, weights: WeightsLike, *, are_deltas: bool = False) -> bytes:

        return tensors.encode_weights(weights, self.info.spec.manifest, are_deltas=are_deltas)

    def upload_checkpoint(self, weights: WeightsLike) -> CheckpointOut:
        """Store weights, to audit with `method="external"`. The head stays where it is."""
        stored = self._transport.upload("POST", self._path("checkpoints"), self._encode(weights))
        return CheckpointOut.model_validate(stored)

    def upload_dataset(
        self,
        client: str,
        inputs: Any,
        labels: Any = None,
        ids: Iterable[str | int] | None = None,
        subjects: Iterable[str | int] | None = None,
    ) -> DatasetOut:
        """Make `client` a hosted site. `subjects` says whose each record is.

        Without `ids`, a record's id is its row number. A language model needs no `labels`.
        """
        path = self._path("clients", client, "dataset")
        return self._upload_records(path, inputs, labels, ids, subjects)

    def upload_holdout(
        self, inputs: Any, labels: Any = None, subjects: Iterable[str | int] | None = None
    ) -> DatasetOut:
        """Records that no client trained on."""
        return self._upload_records(self._path("holdout"), inputs, labels, None, subjects)

    def upload_probe(self, name: str, inputs: Any, labels: Any = None) -> DatasetOut:
        """Inputs and labels that must stop matching, such as a backdoor's."""
        return self._upload_records(self._path("probes", name), inputs, labels, None, None)

    def _upload_records(
        self, path: str, inputs: Any, labels: Any, ids: Any, subjects: Any
    ) -> DatasetOut:

        batch = tensors.inputs_and_labels(self.info.spec, inputs, labels)
        content = tensors.encode_records(*batch, ids, subjects)
        return DatasetOut.model_validate(self._transport.upload("PUT", path, content))

    def check(self, *, site_deadline: float = 30) -> CheckOut:
        """Whether someone could be erased today, and the result be right. It waits for a worker."""
        path = self._path("check")
        found = CheckOut.model_validate(
            self._transport.call("POST", path, {"site_deadline": site_deadline})
        )
        while found.state not in FINISHED:
            found = CheckOut.model_validate(self._transport.call("GET", path, wait=10))
        return found

    def forget(self, **request: Any) -> Request:
        """File a request: `clients=`, `subjects=`, `client=` with `ids=`, or `classes=`.

        The other keywords are those of the HTTP body, such as `method`, `parameters` and `reason`.
        """
        if request.get("dry_run"):
            raise FedforgetError("For a dry run, call `preflight` with the same keywords.")
        return Request(self._transport, UnlearnRequestOut.model_validate(self._file(request)))

    def preflight(self, **request: Any) -> Preflight:
        """Which methods could serve this request, what is missing, and how long each would take."""
        return Preflight.model_validate(self._file({**request, "dry_run": True}))

    def forget_all(self, cases: Iterable[Mapping[str, Any]], **shared: Any) -> list[Filing]:
        """File many requests for one job. A case has `forget`'s keywords, over the `shared` ones.

        One that the service refuses does not stop the rest. One with the reference, date and data
        of a request that stands is not filed again.
        """
        bodies, filings = [self._body({**shared, **case}) for case in cases], []
        for number, body in enumerate(bodies, 1):  # before any is filed
            try:
                UnlearnRequestIn.model_validate(body)
            except ValidationError as error:
                fault = error.errors()[0]
                where = ".".join(map(str, fault["loc"])) or "request"
                raise FedforgetError(
                    f"Case {number}, {where}: {fault['msg']}. Nothing was filed."
                ) from error
        for first in range(0, len(bodies), MOST_FILED_AT_ONCE):
            some = {"requests": bodies[first : first + MOST_FILED_AT_ONCE]}
            answer = self._transport.call("POST", "/unlearn-requests/many", some)
            filings += [
                Filing(
                    Request(self._transport, each.request) if each.request else None,
                    each.is_new,
                    each.refusal.detail if each.refusal else None,
                )
                for each in ManyOut.model_validate(answer).items
            ]
        return filings

    def _file(self, request: dict[str, Any]) -> Any:
        return self._transport.call("POST", "/unlearn-requests", self._body(request))

    def _body(self, request: dict[str, Any]) -> Any:
        given = {name: value for name, value in request.items() if value is not None}
        for name in given.keys() & {"clients", "ids", "subjects", "classes"}:
            if isinstance(given[name], str | int):
                given[name] = [given[name]]
        are_records = given.keys() & {"ids", "subjects"}
        granularity = "class" if "classes" in given else "instance" if are_records else "client"
        body = {"model": self.name, "granularity": granularity, **given}
        return to_jsonable_python(body, fallback=_as_plain)

    def schedule(self, every: str | timedelta | None) -> Schedule | None:
        """Let requests gather, and run them together at an interval such as "7d". None ends it."""
        seconds = round(every.total_seconds()) if isinstance(every, timedelta) else every
        body = {"every_seconds": seconds_in(seconds) if isinstance(seconds, str) else seconds}
        self.info = ModelOut.model_validate(
            self._transport.call("PUT", self._path("schedule"), body)
        )
        return self.info.schedule

    def clients(self) -> list[ClientOut]:
        return list(map(ClientOut.model_validate, self._transport.pages(self._path("clients"))))

    def rounds(self) -> list[RoundOut]:
        return list(map(RoundOut.model_validate, self._transport.pages(self._path("rounds"))))

    def checkpoints(self) -> list[CheckpointOut]:
        return list(
            map(CheckpointOut.model_validate, self._transport.pages(self._path("checkpoints")))
        )

    def readmit(self, client: str, reason: str) -> None:
        """Let a forgotten client train again."""
        self._transport.call("POST", self._path("clients", client, "readmit"), {"reason": reason})

    def declare(
        self,
        *,
        clean_start: bool | None = None,
        data_free: Sequence[str] | None = None,
        privacy: Mapping[str, bool] | None = None,
        training: Mapping[str, Any] | None = None,
    ) -> None:
        """Say what owes nothing to any client's data, or take that back. Reports list it.

        `data_free` are patterns, such as `"positions.*"`, of tensors that no training changes.
        `privacy` is as at registration, and `{}` says that there is none. `training` changes
        those parts of the recipe that it names.
        """
        patterns = [data_free] if isinstance(data_free, str) else data_free and list(data_free)
        body: dict[str, Any] = {
            "clean_start": clean_start,
            "data_free": patterns,
            "privacy": privacy,
        }
        if training:
            recipe = asdict(self.fetch_info().spec.training) | dict(training)
            body["training"] = to_jsonable_python(recipe, fallback=_as_plain)
        self.info = ModelOut.model_validate(
            self._transport.call("PUT", self._path("declarations"), body)
        )

    def set_retention(self, *, keep_deltas: bool) -> None:
        changed = self._transport.call("PUT", self._path("retention"), {"keep_deltas": keep_deltas})
        self.info = ModelOut.model_validate(changed)
