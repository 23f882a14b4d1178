"""Signing in to the console. The browser holds a secret of its own, and never the token."""

import hmac
import secrets
from datetime import timedelta

from sqlalchemy import delete

from fedforget_server.access import tokens
from fedforget_server.access.callers import CONFIGURED_ADMIN, Caller
from fedforget_server.access.tables import ConsoleSession, Token
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import UnauthorizedError

LIFETIME = timedelta(hours=8)


def begin(backend: Backend, caller: Caller, token: str) -> str:
    secret = secrets.token_urlsafe(32)
    session = ConsoleSession(
        secret_sha256=tokens.digest(secret),
        caller_id=caller.id,
        token_proof=_proof(secret, token),
        expires_at=now() + LIFETIME,
    )
    with backend.write() as db:
        db.execute(delete(ConsoleSession).where(ConsoleSession.expires_at <= now()))
        db.add(session)
    return secret


def end(backend: Backend, secret: str) -> None:
    with backend.write() as db:
        db.execute(delete(ConsoleSession).filter_by(secret_sha256=tokens.digest(secret)))


def identify(backend: Backend, secret: str) -> Caller:
    """The token is looked at anew each time, so a session ends when its token does."""
    admin = backend.settings.admin_token
    with backend.read() as db:
        session = db.get(ConsoleSession, tokens.digest(secret))
        if session and session.expires_at > now():
            if admin and session.token_proof == _proof(secret, admin.get_secret_value()):
                return CONFIGURED_ADMIN
            if token := db.scalar(tokens.live_tokens().where(Token.id == session.caller_id)):
                return Caller(token.id, token.role, token.models, token.client)
    raise UnauthorizedError("unauthorized", "The session has ended. Sign in again.")


def _proof(secret: str, token: str) -> str:
    """Keyed by the browser's secret, so the database gives no way to guess a chosen token."""
    return hmac.digest(secret.encode(), token.encode(), "sha256").hex()
