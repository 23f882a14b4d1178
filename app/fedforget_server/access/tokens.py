"""Making and finding tokens. Only their hashes are stored."""

import hashlib
import secrets
from datetime import timedelta

from sqlalchemy import Select, bindparam, select
from sqlalchemy.orm import Session

from fedforget.protocol.api.access import NewToken, TokenIn
from fedforget_server import log
from fedforget_server.access.tables import Token
from fedforget_server.core.database import UtcDateTime, new_id, now
from fedforget_server.core.problems import NotFoundError


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def live_tokens() -> Select[Token]:
    each_time = bindparam("now", callable_=now, type_=UtcDateTime)
    return select(Token).where(~Token.revoked, Token.expires_at > each_time)


def issue(db: Session, body: TokenIn, actor: str, pseudonyms: list[str]) -> NewToken:
    secret = f"ff_{secrets.token_urlsafe(32)}"
    token = Token(
        id=new_id("tok"),
        secret_sha256=digest(secret),
        expires_at=now() + timedelta(days=body.days),
        revoked=False,
        **body.model_dump(exclude={"days"}),
    )
    db.add(token)
    log.record(db, actor, "token.issued", clients=pseudonyms, token=token.id, role=token.role)
    return NewToken.model_validate({**vars(token), "token": secret})


def revoke(db: Session, token_id: str, actor: str) -> Token:
    token = db.scalar(select(Token).filter_by(id=token_id))
    if token is None:
        raise NotFoundError("unknown-token", f'There is no token "{token_id}".')
    if not token.revoked:
        token.revoked = True
        log.record(db, actor, "token.revoked", token=token.id)
    return token


def first_admin_token(db: Session) -> str | None:
    """A new admin token, if nobody could sign in as admin otherwise."""
    if db.scalars(live_tokens().filter_by(role="admin")).first():
        return None
    return issue(db, TokenIn(role="admin", label="first start", days=3650), log.SERVICE, []).token
