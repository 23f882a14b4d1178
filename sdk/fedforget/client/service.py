"""The service as a whole."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any, Self

lazy from torch import nn

from fedforget.client.model import Model
from fedforget.client.request import Request
from fedforget.client.transport import Transport, path_of
from fedforget.protocol.api.access import NewToken, NewWebhook, Role, TokenOut, WebhookOut
from fedforget.protocol.api.log import EventWithNote, LogFilters
from fedforget.protocol.api.models import CheckpointOut, ModelOut, ModelSummary
from fedforget.protocol.api.requests import State, UnlearnRequestOut
lazy from fedforget.client import registration


class Service:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.transport.close()

    def register_model(
        self,
        name: str,
        net: nn.Module,
        *,
        architecture: str,
        input_shape: Sequence[int] | None = None,
        example: Any = None,
        task: str = "multiclass",
        training: Mapping[str, Any] | None = None,
        classes: Sequence[str] | None = None,
        head: str | None = None,
        clean_start: bool = False,
        input_dtype: str = "float32",
        data_free: Sequence[str] = (),
        personal: Sequence[str] = (),
        privacy: Mapping[str, bool] | None = None,
    ) -> Model:
        """Register `net`, with its present weights as the first checkpoint.

        Say `clean_start=True` only if those weights never saw a client's data: retraining will
        then start from them. `data_free` says the same of some fixed tensors, as `Model.declare`.

        In place of `input_shape`, `example` is a batch: a tensor, or a dict of keywords.
        Parameters with `requires_grad=False` are frozen. `personal` are patterns of the tensors
        that stay at each site.
        """

        inputs = registration.inputs_from(example, input_shape, input_dtype)
        patterns = [personal] if isinstance(personal, str) else personal
        described, outputs, weights = registration.describe(net, inputs, task, head, patterns)
        body = {
            **described,
            "name": name,
            "architecture": architecture,
            "training": {
                n: v.tolist() if hasattr(v, "tolist") else v for n, v in (training or {}).items()
            },
            "privacy": None if privacy is None else dict(privacy),
            "classes": [str(label) for label in (range(outputs) if classes is None else classes)],
            "clean_start": clean_start,
            "data_free": [data_free] if isinstance(data_free, str) else list(data_free),
        }
        self.transport.call("POST", "/models", body)
        self.transport.upload("POST", path_of("models", name, "checkpoints"), weights)
        return self.model(name)

    def model(self, name: str) -> Model:
        info = self.transport.call("GET", path_of("models", name))
        return Model(self.transport, ModelOut.model_validate(info))

    def models(self) -> list[ModelSummary]:
        return [ModelSummary.model_validate(item) for item in self.transport.pages("/models")]

    def checkpoint(self, checkpoint_id: str) -> CheckpointOut:
        info = self.transport.call("GET", path_of("checkpoints", checkpoint_id))
        return CheckpointOut.model_validate(info)

    def download_checkpoint(
        self, checkpoint_id: str, path: str | Path, *, frozen: bool = True
    ) -> Path:
        where = path_of("checkpoints", checkpoint_id, "file")
        return self.transport.download(where, Path(path), frozen=frozen)

    def request(self, request_id: str) -> Request:
        info = self.transport.call("GET", path_of("unlearn-requests", request_id))
        return Request(self.transport, UnlearnRequestOut.model_validate(info))

    def requests(
        self,
        *,
        model: str | None = None,
        state: State | None = None,
        due_by: date | None = None,
        overdue: bool = False,
        job: str | None = None,
    ) -> list[Request]:
        filters = {"model": model, "state": state, "due_by": due_by, "overdue": overdue, "job": job}
        items = self.transport.pages("/unlearn-requests", **filters)
        return [Request(self.transport, UnlearnRequestOut.model_validate(item)) for item in items]

    def audit_log(self, **filters: str | datetime | None) -> Iterator[EventWithNote]:
        """By `model`, `request`, `client`, `actor`, `action`, `since` and `until`."""
        if unknown := filters.keys() - LogFilters.model_fields.keys():
            raise TypeError(f"The audit log has no filter {sorted(unknown)[0]!r}.")
        return map(EventWithNote.model_validate, self.transport.pages("/audit-log", **filters))

    def export_log(self, path: str | Path) -> Path:
        """As CSV if the name ends in .csv; otherwise as JSON Lines, the form that verifies."""
        form = "csv" if Path(path).suffix.lower() == ".csv" else "jsonl"
        return self.transport.download("/audit-log/export", Path(path), format=form)

    def log_head(self) -> dict[str, Any]:
        """Signed. Keep it outside the service."""
        return dict(self.transport.call("GET", "/audit-log/head"))

    def signing_keys(self) -> str:
        return self.transport.text("/signing-key")

    def rotate_signing_key(self) -> str:
        return self.transport.call_once("/signing-key/rotate").text

    def create_token(self, role: Role, **options: Any) -> NewToken:
        """`models`, `client` (for a site), `label` and `days`."""
        return NewToken.model_validate(
            self.transport.call_once("/tokens", {"role": role, **options}).json()
        )

    def tokens(self) -> list[TokenOut]:
        return [TokenOut.model_validate(item) for item in self.transport.pages("/tokens")]

    def revoke_token(self, token_id: str) -> TokenOut:
        return TokenOut.model_validate(
            self.transport.call("POST", path_of("tokens", token_id, "revoke"))
        )

    def add_webhook(self, url: str) -> NewWebhook:
        return NewWebhook.model_validate(self.transport.call_once("/webhooks", {"url": url}).json())

    def webhooks(self) -> list[WebhookOut]:
        return [WebhookOut.model_validate(item) for item in self.transport.pages("/webhooks")]

    def remove_webhook(self, webhook_id: str) -> None:
        self.transport.call("DELETE", path_of("webhooks", webhook_id))
