from fastapi import APIRouter
from sqlalchemy import select

from fedforget.protocol.api.common import ModelName, Name, Page
from fedforget.protocol.api.models import ClientOut, ReadmissionIn
from fedforget_server.access.callers import Operator, Reader
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.paging import PagingDep
from fedforget_server.log import notes
from fedforget_server.registry import datasets, exclusions
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.models import Client
from fedforget_server.sites.orders import remote_clients

router = APIRouter(prefix="/models/{model}/clients", tags=["models"])


@router.get("")
def list_clients(
    model: ModelName, caller: Reader, backend: BackendDep, paging: PagingDep
) -> Page[ClientOut]:
    with backend.read() as db:
        get_model(db, model, caller)
        in_force, excluded = exclusions.in_force(db, model), exclusions.excluded_clients(db, model)
        hosted, remote = datasets.by_name(db, model, "client"), remote_clients(db, model)

        def present(client: Client) -> ClientOut:
            name = client.name
            status = {
                "forgotten": name in excluded,
                "site": "hosted" if name in hosted else "remote" if name in remote else None,
                "exclusions_acknowledged": all(
                    exclusions.is_acknowledged(row, [client]) for row in in_force
                ),
            }
            return ClientOut.model_validate(vars(client) | status)

        return paging.page(db, select(Client).filter_by(model_name=model), Client.position, present)


@router.post("/{client}/readmit", status_code=204)
def readmit_client(
    model: ModelName, client: Name, body: ReadmissionIn, caller: Operator, backend: BackendDep
) -> None:
    """Let a forgotten client train again."""
    with backend.read() as db:
        get_model(db, model, caller)
    with notes.staged(backend, model, body.reason) as reason, backend.write() as db:
        exclusions.readmit(db, model, client, caller.id, reason)
