from fastapi import APIRouter, Response

from fedforget.protocol.api.common import Id
from fedforget_server.access.callers import Reader
from fedforget_server.core.backend import BackendDep
from fedforget_server.erasures import bundles
from fedforget_server.erasures.lookup import get_request, record_event, writing

router = APIRouter(tags=["requests"])


class Zip(Response):
    media_type = "application/zip"


@router.get("/unlearn-requests/{request_id}/evidence", response_class=Zip)
def download_evidence(request_id: Id, caller: Reader, backend: BackendDep) -> Response:
    """The request's own events, signed; its report and receipt, if it has them; and the keys."""
    with writing(backend, request_id, caller) as (db, request):
        record_event(db, caller.id, "evidence.downloaded", request)
    with backend.read() as db:
        content = bundles.of_request(backend, db, get_request(db, request_id))
    name = f'attachment; filename="evidence-{request_id}.zip"'
    return Zip(content, headers={"Content-Disposition": name, "Cache-Control": "no-store"})
