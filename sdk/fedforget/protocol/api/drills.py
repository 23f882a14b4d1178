"""A check of whether a model is ready for an erasure."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from fedforget.protocol.api.common import In, Out
from fedforget.protocol.api.requests import MethodOption, State

Topic = Literal["sites", "privacy", "fixed-tensors", "hold-out", "recipe", "data-file"]


class CheckIn(In):
    site_deadline: float = Field(
        30, gt=0, le=3600, description="Seconds to wait for a silent site."
    )


class Finding(Out):
    topic: Topic
    status: Literal["ok", "warning", "problem"]
    detail: str
    clients: list[str] = Field([], description="Those that it is about.")


class CheckOut(Out):
    id: str
    model: str
    state: State
    created_at: datetime
    ready: bool | None = Field(None, description="Once it has ended: whether it found no problem.")
    recipe: Literal["confirmed", "not confirmed", "contradicted"] | None = None
    findings: list[Finding] = Field([], description="Once it has ended.")
    methods: list[MethodOption] = Field([], description="What an erasure would cost.")
    error: str | None = None
