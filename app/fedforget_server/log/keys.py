"""The Ed25519 keys that sign reports, receipts and heads of the log."""

from typing import Any

from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from fedforget.evidence import chain, statements
from fedforget_server import log
from fedforget_server.core.database import now
from fedforget_server.core.problems import UnavailableError
from fedforget_server.core.settings import Settings
from fedforget_server.log.tables import SigningKey


def _passphrase(settings: Settings) -> bytes | None:
    secret = settings.key_passphrase
    return secret.get_secret_value().encode() if secret else None


def rotate(db: Session, settings: Settings, actor: str) -> None:
    """Make a new key. The old ones can no longer sign, and still verify."""
    key, passphrase = Ed25519PrivateKey.generate(), _passphrase(settings)
    protection = pem.BestAvailableEncryption(passphrase) if passphrase else pem.NoEncryption()
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, protection)
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    db.execute(update(SigningKey).values(private_pem=None))
    db.add(SigningKey(public_pem=public.decode(), private_pem=private.decode()))
    log.record(db, actor, "key.created", keyid=statements.public_keys(public)[0].keyid)


def public_pem(db: Session) -> str:
    """All the keys there have been, the current one first."""
    return "".join(db.scalars(select(SigningKey.public_pem).order_by(SigningKey.id.desc())))


def current(db: Session, settings: Settings) -> Ed25519PrivateKey:
    stored = db.scalars(select(SigningKey.private_pem).order_by(SigningKey.id.desc())).first() or ""
    # A key made before a passphrase was set stays usable until it is rotated.
    passphrase = _passphrase(settings) if "ENCRYPTED" in stored else None
    try:
        key = pem.load_pem_private_key(stored.encode(), passphrase)
    except (TypeError, ValueError) as error:
        raise UnavailableError(
            "key-locked", "FEDFORGET_KEY_PASSPHRASE does not open the signing key."
        ) from error
    assert isinstance(key, Ed25519PrivateKey)
    return key


def signed_head(db: Session, settings: Settings) -> dict[str, Any]:
    statement = chain.head_statement(*log.head(db), signed_at=log.timestamp(now()))
    return statements.sign(statement, current(db, settings))
