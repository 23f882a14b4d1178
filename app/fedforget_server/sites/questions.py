"""Asking remote sites something outside any job, while a caller waits for the answer."""

import threading
import time
from collections.abc import Collection
from contextlib import ExitStack
from datetime import timedelta

from sqlalchemy import select

from fedforget.protocol.api.sites import ReplyIn
from fedforget.protocol.orders import Order, Summary
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import new_id, now
from fedforget_server.core.signals import LOOK_ANYWAY_AFTER, announce
from fedforget_server.registry import clients
from fedforget_server.sites import orders
from fedforget_server.sites.tables import SiteWork

LONGEST_WAIT = 5.0
ABANDONED_AFTER = timedelta(minutes=1)


def ask(
    backend: Backend, model_name: str, names: Collection[str], order: Order
) -> dict[str, Summary]:
    """The answers of those that are online, and quick."""
    with backend.write(model_name) as db:
        sent = {
            new_id("work"): client.name
            for client in clients.require(db, model_name, names)
            if client.is_online
        }
        stored = orders.ORDER.dump_python(order, mode="json")
        for work_id, name in sent.items():
            db.add(
                SiteWork(id=work_id, model_name=model_name, client=name, order=stored, inputs={})
            )
            announce(db, orders.work_topic(model_name, name))
    try:
        replies = _replies(backend, list(sent))
    finally:
        with backend.write(model_name) as db:
            orders.remove(db, SiteWork.id.in_(sent))
    return {name: reply.summary for name, reply in replies.items() if reply.summary}


def _replies(backend: Backend, work_ids: list[str]) -> dict[str, ReplyIn]:
    answered = select(SiteWork).where(SiteWork.id.in_(work_ids), SiteWork.answered)
    deadline, signal = time.monotonic() + LONGEST_WAIT, threading.Event()
    with ExitStack() as listeners:
        for work_id in work_ids:
            listeners.enter_context(backend.signals.listening(work_id, signal.set))
        while True:
            with backend.read() as db:
                replies = {w.client: ReplyIn.model_validate(w.reply) for w in db.scalars(answered)}
            if len(replies) == len(work_ids) or time.monotonic() > deadline:
                return replies
            signal.wait(LOOK_ANYWAY_AFTER)
            signal.clear()


def drop_abandoned(backend: Backend) -> None:
    """Those whose caller's process died."""
    is_abandoned = SiteWork.job_id.is_(None) & (SiteWork.created_at < now() - ABANDONED_AFTER)
    with backend.read() as db:
        if db.scalar(select(SiteWork.id).where(is_abandoned).limit(1)) is None:
            return
    with backend.write() as db:
        orders.remove(db, is_abandoned)
