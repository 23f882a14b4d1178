"""Sites that missed a deadline, so that a dead one does not cost that long in every job."""

from sqlalchemy.orm import Session

from fedforget_server.core.database import now
from fedforget_server.registry.tables.models import Client
from fedforget_server.sites.tables import Absence

SHORT_WAIT = 5.0  # seconds: enough for an agent that is being started just now


def patience(db: Session, client: Client, deadline: float) -> float:
    """The seconds of silence to allow. A deadline longer than any it missed is kept in full."""
    return min(SHORT_WAIT, deadline) if deadline <= _longest_missed(db, client) else deadline


def note(db: Session, client: Client, deadline: float) -> None:
    missed = max(deadline, _longest_missed(db, client))
    db.merge(
        Absence(model_name=client.model_name, client=client.name, deadline=missed, noted_at=now())
    )


def _longest_missed(db: Session, client: Client) -> float:
    """Since its agent was last heard from."""
    absence = db.get(Absence, (client.model_name, client.name))
    if absence is None or (client.agent_seen_at and client.agent_seen_at > absence.noted_at):
        return 0
    return absence.deadline
