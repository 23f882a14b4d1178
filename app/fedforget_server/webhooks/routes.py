import base64
import secrets

from fastapi import APIRouter
from sqlalchemy import select

from fedforget.protocol.api.access import NewWebhook, WebhookIn, WebhookOut
from fedforget.protocol.api.common import Id, Page
from fedforget_server import log
from fedforget_server.access.callers import Admin
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.paging import PagingDep
from fedforget_server.webhooks.tables import Webhook

router = APIRouter(prefix="/webhooks", tags=["access"])


@router.post("", status_code=201)
def add_webhook(body: WebhookIn, caller: Admin, backend: BackendDep) -> NewWebhook:
    """Allow a destination. The service calls out to no other."""
    secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
    with backend.write() as db:
        hook = Webhook(url=str(body.url), secret=secret, told_up_to=log.head(db)[0])
        db.add(hook)
        db.flush()
        log.record(db, caller.id, "webhook.added", webhook=hook.id)
        return NewWebhook.model_validate(hook)


@router.get("")
def list_webhooks(_: Admin, backend: BackendDep, paging: PagingDep) -> Page[WebhookOut]:
    with backend.read() as db:
        return paging.page(db, select(Webhook), Webhook.position, WebhookOut.model_validate)


@router.delete("/{webhook_id}", status_code=204)
def remove_webhook(webhook_id: Id, caller: Admin, backend: BackendDep) -> None:
    with backend.write() as db:
        if hook := db.scalar(select(Webhook).filter_by(id=webhook_id)):
            db.delete(hook)
            log.record(db, caller.id, "webhook.removed", webhook=hook.id)
