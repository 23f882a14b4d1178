import secrets
from datetime import datetime
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from fedforget.protocol.api.models import Logits
from fedforget.protocol.spec import ModelSpec
from fedforget_server.core.database import Table, new_id, now

SPEC = TypeAdapter(ModelSpec)


class Model(Table):
    __tablename__ = "models"

    position: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    stored_spec: Mapped[dict[str, Any]]
    classes: Mapped[list[str]]
    clean_start: Mapped[bool]
    data_free: Mapped[list[str]] = mapped_column(default=list)
    keep_deltas: Mapped[bool] = mapped_column(default=True)
    id_key: Mapped[str] = mapped_column(default=lambda: secrets.token_hex(32))
    head_checkpoint_id: Mapped[str | None]
    fingerprint: Mapped[Logits | None]  # passes to the initial weights when they arrive
    created_at: Mapped[datetime] = mapped_column(default=now)
    # The way back from each of the latest promotions: see `base_check`.
    ways_back: Mapped[list[dict[str, Any]]] = mapped_column(default=list, deferred=True)
    watched_checkpoint_id: Mapped[str | None]  # the last head that was searched for relearning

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
    # One hash of the first records of its agent's file: as it is now, and as it was trained on.
    first_rows: Mapped[str | None]
    trained_first_rows: Mapped[str | None]
