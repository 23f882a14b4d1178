"""The log is the outbox: each destination gets its events in order, at least once."""

import json
import logging
from datetime import timedelta

import httpx
from sqlalchemy import select
from sqlalchemy.orm import Session
from standardwebhooks import Webhook as Signer

from fedforget.protocol.api import log as wire
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.log.tables import Event
from fedforget_server.webhooks.tables import Webhook

logger = logging.getLogger(__name__)

ACTIONS = (
    *("request.accepted", "request.cancelled", "request.promoted", "request.purged"),
    *("request.promotion-refused", "job.succeeded", "job.failed"),
)
TIMEOUT = 10
LONGEST_BACK_OFF = 3600


def _next_event(db: Session, hook: Webhook) -> Event | None:
    untold = select(Event).where(Event.seq > hook.told_up_to, Event.action.in_(ACTIONS))
    return db.scalar(untold.order_by(Event.seq).limit(1)) if hook.not_before <= now() else None


def deliver_due(backend: Backend) -> None:
    with backend.read() as db:
        due = [hook.position for hook in db.scalars(select(Webhook)) if _next_event(db, hook)]
    for position in due:
        while _deliver_next(backend, position):
            pass


def _deliver_next(backend: Backend, position: int) -> bool:
    with backend.write() as db:
        hook = db.get(Webhook, position)
        if hook is None or (event := _next_event(db, hook)) is None:
            return False
        hook.not_before = now() + timedelta(seconds=4 * TIMEOUT)  # other replicas keep off
    delivered = _post(hook, event)
    with backend.write() as db:
        if hook := db.get(Webhook, position):
            hook.failures = 0 if delivered else hook.failures + 1
            hook.told_up_to = event.seq if delivered else hook.told_up_to
            back_off = min(2 ** min(hook.failures, 20) - 1, LONGEST_BACK_OFF)
            hook.not_before = now() + timedelta(seconds=back_off)
    return delivered


def _post(hook: Webhook, event: Event) -> bool:
    data = wire.Event.model_validate(event).model_dump()
    body = json.dumps({"type": event.action, "timestamp": event.time, "data": data})
    message_id, sent_at = f"msg_{event.hash[:32]}", now()
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(sent_at.timestamp())),
        "webhook-signature": Signer(hook.secret).sign(message_id, sent_at, body),
    }
    try:  # A redirect is not followed, and the answer's body is not read.
        with httpx.stream(
            "POST", hook.url, content=body, headers=headers, timeout=TIMEOUT
        ) as answer:
            return answer.is_success
    except httpx.HTTPError as error:
        logger.warning("Webhook %s was not delivered: %s", hook.id, type(error).__name__)
        return False
