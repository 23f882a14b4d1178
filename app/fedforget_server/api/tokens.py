from fastapi import APIRouter
from sqlalchemy import select

from fedforget.protocol.api.access import NewToken, TokenIn, TokenOut
from fedforget.protocol.api.common import Id, Page
from fedforget_server.access import tokens
from fedforget_server.access.callers import Admin
from fedforget_server.access.tables import Token
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.paging import PagingDep
from fedforget_server.registry import clients
from fedforget_server.registry.models import get_model

router = APIRouter(prefix="/tokens", tags=["access"])


@router.post("", status_code=201)
def create_token(body: TokenIn, caller: Admin, backend: BackendDep) -> NewToken:
    """Issue a token. A site's token also makes its client a remote site."""
    with backend.write() as db:
        sites = []
        if body.client and body.models:
            sites = clients.enrol(db, get_model(db, body.models[0], caller).name, [body.client])
        return tokens.issue(db, body, caller.id, [client.pseudonym for client in sites])


@router.get("")
def list_tokens(_: Admin, backend: BackendDep, paging: PagingDep) -> Page[TokenOut]:
    with backend.read() as db:
        return paging.page(db, select(Token), Token.position, TokenOut.model_validate)


@router.post("/{token_id}/revoke")
def revoke_token(token_id: Id, caller: Admin, backend: BackendDep) -> TokenOut:
    with backend.write() as db:
        return TokenOut.model_validate(tokens.revoke(db, token_id, caller.id))
