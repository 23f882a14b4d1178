"""Who is calling. A route states its rule by the type of its `caller`."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import Depends, Request
from fastapi.dependencies.models import Dependant
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy import bindparam

from fedforget.protocol.api.access import Role
from fedforget_server.access import tokens
from fedforget_server.access.tables import Token
from fedforget_server.core.backend import Backend
from fedforget_server.core.limits import allowance_of
from fedforget_server.core.problems import ForbiddenError, UnauthorizedError

_bearer = HTTPBearer(auto_error=False)
Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]


@dataclass(frozen=True)
class Caller:
    id: str
    role: Role
    models: list[str] | None = None
    client: str | None = None

    def check_model(self, name: str) -> None:
        if self.models is not None and name not in self.models:
            raise ForbiddenError("other-model", "This token is not valid for that model.")


CONFIGURED_ADMIN = Caller("admin", "admin")  # whoever has FEDFORGET_ADMIN_TOKEN
Identify = Callable[[Backend, str], Caller]

# Built once: building a statement takes longer than running it, and every call runs this one.
_LIVE_TOKEN = (
    tokens.live_tokens()
    .where(Token.secret_sha256 == bindparam("digest"))
    .with_only_columns(Token.id, Token.role, Token.models, Token.client)
)


def identify(backend: Backend, secret: str) -> Caller:
    digest, admin = tokens.digest(secret), backend.settings.admin_token
    if admin and secrets.compare_digest(digest, tokens.digest(admin.get_secret_value())):
        return CONFIGURED_ADMIN
    with backend.read() as db:
        token = db.connection().execute(_LIVE_TOKEN, {"digest": digest}).first()
    if token is None:
        raise UnauthorizedError(
            "unauthorized",
            "The bearer token is missing, unknown, expired or revoked.",
            {"WWW-Authenticate": "Bearer"},
        )
    return Caller(token.id, token.role, token.models, token.client)


class Allow:
    def __init__(self, *roles: Role) -> None:
        self.roles = roles

    async def __call__(self, request: Request, credentials: Credentials) -> Caller:
        return await self.let_in(request, credentials.credentials if credentials else "")

    async def let_in(self, request: Request, secret: str, by: Identify = identify) -> Caller:
        """Once for a request, though `admit_before_body` and then the route both ask."""
        if getattr(request.state, "rule", None) is not self:
            allowance = allowance_of(request)
            backend = allowance.backend
            request.state.caller = await backend.look_up(partial(self.admit, backend, secret, by))
            request.state.rule = self
            allowance.grant(request.state.caller.id, partial(by, backend, secret))
        caller: Caller = request.state.caller
        return caller

    def admit(self, backend: Backend, secret: str, by: Identify = identify) -> Caller:
        caller = by(backend, secret)
        backend.rate_limit.admit(caller.id)
        self.check(caller)
        return caller

    def check(self, caller: Caller) -> None:
        if caller.role not in self.roles:
            raise ForbiddenError(
                "wrong-role",
                f"This needs the role {' or '.join(self.roles)}; the token's is {caller.role}.",
            )


async def admit_before_body(request: Request) -> None:
    """Apply the route's rule now. FastAPI would apply it only after parsing the body."""
    for rule in _rules_of(request.scope["route"].dependant):
        await rule(request, await _bearer(request))


def _rules_of(dependant: Dependant) -> Iterator[Allow]:
    for dependency in dependant.dependencies:
        if isinstance(dependency.call, Allow):
            yield dependency.call
        yield from _rules_of(dependency)


ADMINS = Allow("admin")
OPERATORS = Allow(*ADMINS.roles, "operator")
OFFICERS = Allow(*OPERATORS.roles, "officer")
READERS = Allow(*OFFICERS.roles, "auditor")

Admin = Annotated[Caller, Depends(ADMINS)]
Operator = Annotated[Caller, Depends(OPERATORS)]
Officer = Annotated[Caller, Depends(OFFICERS)]
Reader = Annotated[Caller, Depends(READERS)]
Agent = Annotated[Caller, Depends(Allow("site"))]
