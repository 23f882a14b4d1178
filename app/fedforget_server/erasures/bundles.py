"""One case's proof, as a zip that verifies offline. It holds no other case's events."""

import io
import json
import zipfile

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.evidence import extracts, statements, verification
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import keys
from fedforget_server.log.tables import Event


def of_request(backend: Backend, db: Session, request: UnlearnRequest) -> bytes:
    signed = {
        verification.REPORT_FILE: request.report.envelope if request.report else None,
        verification.RECEIPT_FILE: request.receipt,
    }
    documents = {name: envelope for name, envelope in signed.items() if envelope}
    own = select(Event.__table__).where(Event.request == request.id).order_by(Event.seq)
    extract = extracts.statement(
        request.id,
        _stage(request),
        events=[row._asdict() for row in db.execute(own)],
        documents=documents,
        head=log.head(db),
        signed_at=log.timestamp(now()),
    )
    key = keys.current(db, backend.settings)
    documents[verification.EXTRACT_FILE] = statements.sign(extract, key)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as bundle:
        for name, envelope in documents.items():
            bundle.writestr(name, json.dumps(envelope))
        bundle.writestr("key.pem", keys.public_pem(db))
    return content.getvalue()


def _stage(request: UnlearnRequest) -> extracts.Stage:
    if request.cancelled:
        return "cancelled"
    if request.relearned_at:
        return "relearned"
    return "purged" if request.purged_at else "promoted" if request.promoted_at else "open"
