"""In-toto statements in DSSE envelopes, signed with Ed25519."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from securesystemslib import exceptions
from securesystemslib.dsse import Envelope
from securesystemslib.signer import CryptoSigner, Key, SSlibKey

from fedforget.errors import VerificationError

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"

REPORT = "urn:fedforget:report:v1"
RECEIPT = "urn:fedforget:purge-receipt:v1"
LOG_HEAD = "urn:fedforget:log-head:v1"
LOG_EXTRACT = "urn:fedforget:log-extract:v1"


@dataclass(frozen=True)
class Statement:
    """A claim (`predicate`) about one thing, which is named by its SHA-256."""

    predicate_type: str
    subject_name: str
    subject_sha256: str
    predicate: dict[str, Any]


def sign(statement: Statement, key: Ed25519PrivateKey) -> dict[str, Any]:
    payload = {
        "_type": STATEMENT_TYPE,
        "subject": [
            {"name": statement.subject_name, "digest": {"sha256": statement.subject_sha256}}
        ],
        "predicateType": statement.predicate_type,
        "predicate": statement.predicate,
    }
    envelope = Envelope(json.dumps(payload, allow_nan=False).encode(), PAYLOAD_TYPE, {})
    envelope.sign(CryptoSigner(key))
    return envelope.to_dict()


def public_keys(pem: bytes) -> list[Key]:
    """Every key in a PEM file: after a rotation, the service has more than one."""
    blocks = re.findall(rb"-----BEGIN PUBLIC KEY-----.+?-----END PUBLIC KEY-----", pem, re.DOTALL)
    if not blocks:
        raise VerificationError("The key file holds no PEM public key. Get it from /signing-key.")
    try:
        return [SSlibKey.from_crypto(load_pem_public_key(block)) for block in blocks]
    except (ValueError, UnsupportedAlgorithm) as error:
        raise VerificationError(f"The key file is damaged: {error}") from error


def read(envelope: Mapping[str, Any]) -> Statement:
    """What an envelope says, with its signature unchecked."""
    try:
        payload = json.loads(_parse(envelope).payload)
        [subject] = payload["subject"]
        digest = subject["digest"]["sha256"]
        return Statement(payload["predicateType"], subject["name"], digest, payload["predicate"])
    except (KeyError, TypeError, ValueError) as error:
        raise VerificationError("The envelope does not hold a fedforget statement.") from error


def verify(envelope: Mapping[str, Any], keys: Sequence[Key]) -> Statement:
    parsed = _parse(envelope)
    if not {key.keyid for key in keys} & parsed.signatures.keys():
        signers = ", ".join(keyid[:12] for keyid in parsed.signatures) or "nobody"
        raise VerificationError(f"Wrong key: this was signed by {signers}, not by the key given.")
    try:
        parsed.verify(list(keys), threshold=1)
    except exceptions.VerificationError as error:
        raise VerificationError(
            "The signature does not match: this was edited after it was signed."
        ) from error
    return read(envelope)


def _parse(envelope: Mapping[str, Any]) -> Envelope:
    try:
        parsed = Envelope.from_dict(copy.deepcopy(dict(envelope)))  # it consumes its argument
    except (AttributeError, KeyError, TypeError, ValueError, exceptions.FormatError) as error:
        raise VerificationError("This is not a DSSE envelope, or it was edited.") from error
    if parsed.payload_type != PAYLOAD_TYPE:
        raise VerificationError(f"The envelope's payload type was edited: not {PAYLOAD_TYPE}.")
    return parsed
