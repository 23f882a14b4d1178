"""What an agent tells the service of its file, and of the exclusions that it keeps."""

from sqlalchemy.orm import Session

from fedforget.protocol.api.sites import AcknowledgementIn, SiteDataIn
from fedforget.protocol.orders import Binding
from fedforget_server import log
from fedforget_server.core.problems import ConflictError
from fedforget_server.registry import exclusions
from fedforget_server.registry.tables.models import Client


def acknowledge(db: Session, client: Client, body: AcknowledgementIn, actor: str) -> None:
    in_force = exclusions.in_force(db, client.model_name, client.name)
    if body.exclusions_digest != exclusions.digest(exclusions.combined(in_force).at(client.name)):
        raise ConflictError("exclusions-changed", "The list has changed. Fetch it again.")
    client.acknowledged_records = body.retained
    if client.acknowledged != (ids := [row.id for row in in_force]):
        client.acknowledged = ids
        log.record(
            db, actor, "site.acknowledged", model=client.model_name, clients=[client.pseudonym]
        )


def note_file(client: Client, body: SiteDataIn) -> None:
    """The first file that has the right length counts as the one that was trained on."""
    client.first_rows = body.first_rows
    if client.trained_first_rows is None and _has_trained_on(client, body.records):
        client.trained_first_rows = body.first_rows


def _has_trained_on(client: Client, records: int) -> bool:
    return client.examples <= 1 or client.examples == records  # 1 is only an equal weight


def why_rows_may_have_moved(client: Client, binding: Binding, records: int) -> str | None:
    """A row number means a row of the file that the site last trained on, and of no other."""
    if not binding.has_row_numbers:
        return None
    if client.trained_first_rows is None:
        if _has_trained_on(client, records):
            return None
        return f"it holds {records} records, and last trained on {client.examples:g}"
    if binding.first_rows != client.trained_first_rows:
        return "its file is not the one that it last trained on, or is in another order"
    return None
