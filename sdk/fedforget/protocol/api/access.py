"""What only an admin sets up: tokens, and destinations for webhooks."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field, HttpUrl, model_validator

from fedforget.protocol.api.common import In, ModelName, Name, Out

Role = Literal["admin", "operator", "officer", "auditor", "site"]


class TokenIn(In):
    role: Role
    label: Name | None = Field(
        None, description="Whose it is. The console shows it; the log holds only the id."
    )
    models: list[ModelName] | None = Field(None, min_length=1, description="Default: all.")
    client: Name | None = Field(None, description="For a site.")
    days: int = Field(365, ge=1, le=3650, description="Until it expires.")

    @model_validator(mode="after")
    def _fits_the_role(self) -> Self:
        if self.role == "site" and (self.client is None or len(self.models or ()) != 1):
            raise ValueError("a site's token needs one model and a client")
        if self.role != "site" and self.client is not None:
            raise ValueError("only a site's token names a client")
        if self.role == "admin" and self.models is not None:
            raise ValueError("an admin makes tokens for any model, so cannot be limited to some")
        return self


class TokenOut(Out):
    id: str
    role: Role
    label: str | None
    models: list[str] | None
    client: str | None
    expires_at: datetime
    revoked: bool


class NewToken(TokenOut):
    token: str = Field(description="Shown only here.")


class WebhookIn(In):
    url: HttpUrl


class WebhookOut(Out):
    id: str
    url: str
    failures: int = Field(description="In a row. It is tried again, up to an hour apart.")
    disabled: bool = Field(description="Its receiver answered 410.")


class NewWebhook(WebhookOut):
    secret: str = Field(description="For a Standard Webhooks library. Shown only here.")
