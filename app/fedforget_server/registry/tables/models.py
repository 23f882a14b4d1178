import secrets
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import ForeignKey, String, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from fedforget.protocol.api.models import Logits, PrivacySign
from fedforget.protocol.spec import ModelSpec, Privacy
from fedforget_server.core.database import Table, new_id, now
from fedforget_server.core.storage.blobs import Blob

SPEC = TypeAdapter(ModelSpec)
ONLINE_WITHIN = timedelta(seconds=30)


class Model(Table):
    __tablename__ = "models"

    position: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    stored_spec: Mapped[dict[str, Any]]
    classes: Mapped[list[str]]
    clean_start: Mapped[bool]
    data_free: Mapped[list[str]] = mapped_column(default=list)
    stored_privacy: Mapped[dict[str, Any] | None]  # None until the operator has said
    privacy_sign: Mapped[PrivacySign | None] = mapped_column(
        String
    )  # the first that a round showed
    frozen_key: Mapped[str | None] = mapped_column(ForeignKey("blobs.key"), index=True)
    keep_deltas: Mapped[bool] = mapped_column(default=True)
    id_key: Mapped[str] = mapped_column(default=lambda: secrets.token_hex(32))
    head_checkpoint_id: Mapped[str | None]
    fingerprint: Mapped[Logits | None]  # passes to the initial weights when they arrive
    created_at: Mapped[datetime] = mapped_column(default=now)
    # The way back from each of the latest promotions: see `base_check`.
    ways_back: Mapped[list[dict[str, Any]]] = mapped_column(default=list, deferred=True)
    pace: Mapped[dict[str, Any] | None]  # see `erasures.pace`
    watched_checkpoint_id: Mapped[str | None]  # the last head that was searched for relearning
    # With a schedule, requests run at whole numbers of intervals after it was set.
    schedule_seconds: Mapped[int | None]
    schedule_since: Mapped[datetime | None]

    frozen: Mapped[Blob | None] = relationship(lazy="joined")

    @property
    def privacy(self) -> Privacy | None:
        return None if self.stored_privacy is None else Privacy(**self.stored_privacy)

    @cached_property
    def spec(self) -> ModelSpec:
        return SPEC.validate_python(self.stored_spec)


class Client(Table):
    __tablename__ = "clients"
    __table_args__ = (UniqueConstraint("model_name", "name"),)

    position: Mapped[int] = mapped_column(primary_key=True)
    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"))
    name: Mapped[str] = mapped_column(index=True)
    pseudonym: Mapped[str] = mapped_column(default=lambda: new_id("client"))
    rounds: Mapped[int] = mapped_column(default=0)
    examples: Mapped[float] = mapped_column(default=0)
    agent_seen_at: Mapped[datetime | None]
    acknowledged: Mapped[list[int]] = mapped_column(default=list)  # ids of exclusions
    acknowledged_records: Mapped[int | None]  # how many it said that it then trains on
    # What its last replay of a recorded round found, and on which version of its data.
    replayed: Mapped[dict[str, Any] | None]
    # One hash of the first records of its agent's file: as it is now, and as it was trained on.
    first_rows: Mapped[str | None]
    trained_first_rows: Mapped[str | None]
    has_canaries: Mapped[bool] = mapped_column(default=False, server_default=false())

    @property
    def is_online(self) -> bool:
        return self.agent_seen_at is not None and now() - self.agent_seen_at < ONLINE_WITHIN
