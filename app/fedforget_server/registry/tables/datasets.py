from typing import Literal

from sqlalchemy import ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

from fedforget_server.core.database import Table
from fedforget_server.core.storage.blobs import Blob

DatasetRole = Literal["client", "holdout", "probe"]


class Dataset(Table):
    __tablename__ = "datasets"

    model_name: Mapped[str] = mapped_column(ForeignKey("models.name"), primary_key=True)
    role: Mapped[DatasetRole] = mapped_column(String, primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)  # the client's or the probe's
    records: Mapped[int]
    blob_key: Mapped[str] = mapped_column(ForeignKey("blobs.key"), index=True)

    blob: Mapped[Blob] = relationship(lazy="joined")

    @property
    def sha256(self) -> str:
        return self.blob.sha256
