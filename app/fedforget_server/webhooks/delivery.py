"""The log is the outbox: each destination gets its events in order, at least once."""

import json
import logging
from datetime import timedelta

import httpx
from sqlalchemy import select
from sqlalchemy.orm import Session
from standardwebhooks import Webhook as Signer
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from fedforget.protocol.api import log as wire
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.log.tables import Event
from fedforget_server.webhooks.tables import NEVER, Webhook

logger = logging.getLogger(__name__)

ACTIONS = (
    *("request.accepted", "request.cancelled", "request.promoted", "request.purged"),
    *("request.promotion-refused", "request.relearned", "job.succeeded", "job.failed"),
)
TIMEOUT = 10
LONGEST_BACK_OFF = 3600
LONGEST_RETRY_AFTER = 6 * 3600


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
    answer = _post(hook, event)
    with backend.write() as db:
        if (hook := db.get(Webhook, position)) and not hook.disabled:
            _note_answer(db, hook, event, answer)
    return answer is not None and answer.is_success


def _note_answer(db: Session, hook: Webhook, event: Event, answer: httpx.Response | None) -> None:
    if answer is not None and answer.is_success:
        hook.failures, hook.told_up_to, hook.not_before = 0, event.seq, now()
        return
    hook.failures += 1
    if answer is not None and answer.status_code == httpx.codes.GONE:
        hook.not_before = NEVER
        log.record(db, log.SERVICE, "webhook.disabled", webhook=hook.id)
        return
    back_off = min(2 ** min(hook.failures, 20) - 1, LONGEST_BACK_OFF)
    hook.not_before = now() + timedelta(seconds=max(back_off, _retry_after(answer)))


def _retry_after(answer: httpx.Response | None) -> float:
    """The seconds that the receiver asks for, as a number or a date."""
    asked = "" if answer is None else answer.headers.get("retry-after", "")
    try:
        return min(Retry().parse_retry_after(asked), LONGEST_RETRY_AFTER)
    except InvalidHeader, ValueError, OverflowError:
        return 0


def _post(hook: Webhook, event: Event) -> httpx.Response | None:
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
            return answer
    except httpx.HTTPError as error:
        logger.warning("Webhook %s was not delivered: %s", hook.id, type(error).__name__)
        return None
