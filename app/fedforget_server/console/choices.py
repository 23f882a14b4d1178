"""What forms offer to choose from."""

from sqlalchemy.orm import Session

from fedforget_server.access.callers import Caller
from fedforget_server.registry.models import visible_to
from fedforget_server.registry.tables.models import Model


def model_names(db: Session, caller: Caller) -> list[str]:
    return list(db.scalars(visible_to(caller).with_only_columns(Model.name).order_by(Model.name)))
