"""Everything that FEDFORGET_* variables set for the coordinator and its workers."""

from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

CredentialSource = Literal["url", "environment", "file", "role"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="FEDFORGET_", env_ignore_empty=True, hide_input_in_errors=True
    )

    home: Path = Path("~/.fedforget")
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    store_url: SecretStr | None = None
    store_credentials: CredentialSource = "url"
    admin_token: SecretStr | None = None
    key_passphrase: SecretStr | None = None
    max_upload_bytes: int = Field(32 * 2**30, ge=1)
    max_json_bytes: int = Field(32 * 2**20, ge=1)
    max_requests_per_second: float = Field(1000, ge=1)
    max_transfers_per_token: int = Field(32, ge=1)
    stall_seconds: float = Field(30, ge=1, le=86_400)
    reserve_bytes: int | None = Field(None, ge=0)
    lease_seconds: float = Field(30, ge=1)
    max_waiting_jobs: int = Field(8, ge=0)
    max_workers_per_job: int = Field(8, ge=1)

    @property
    def folder(self) -> Path:
        return self.home.expanduser().resolve()
