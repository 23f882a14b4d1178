"""The console's lists, and the API's, with ten thousand requests."""

from collections.abc import Iterator
from datetime import timedelta
from functools import partial

import httpx
from sqlalchemy import insert, select

from benchmarks.speed.bench import Bench
from benchmarks.speed.rows import Row, medians, shown
from benchmarks.speed.unlearning import recorded
from fedforget_server import log
from fedforget_server.core.database import new_id, now
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import Report, UnlearnRequest
from tests.support.processes import TOKEN, Server
from tests.support.stack import Stack

FILED, IN_ALL, TARGET_SECONDS = 100, 10_000, 0.2
# Each path, and words that show that its answer is not an empty list.
LISTS = {
    "Requests": ("/console/requests", f"All ({IN_ALL:,})"),
    "Requests, the last page": (f"/console/requests?page={IN_ALL // 50}", "Closed</span>"),
    "Requests that need attention": ("/console/requests?view=attention", "overdue"),
    "A search by reference": ("/console/requests?search=dsr/2027/99", "DSR/2027/99"),
    "A search by due date": (f"/console/requests?due_by={now().date()}", "overdue"),
    "Models": ("/console/models", "mlp"),
    "The log": ("/console/log", "Older events"),
    "The API's list: 100 requests, each with a reason": ("/unlearn-requests", "Reason 99"),
}


def _fill(server: Server) -> None:
    """The first are filed. The rest are copies of their rows, in a mix of states."""
    model = recorded(server, "mlp", (30,), 1, 2)[0]
    for number in range(FILED):
        model.forget(clients=["site-0"], reference=f"DSR/2027/{number}", reason=f"Reason {number}")
    with server.backend.write() as db:
        filed = db.execute(select(UnlearnRequest.__table__)).mappings().all()
        job = db.execute(select(Job.__table__)).mappings().first() or {}
        requests, jobs, reports = [], [], []
        for number in range(FILED, IN_ALL):
            own = {"position": number + 1, "id": new_id("req"), "job_id": new_id("job")}
            closed_at = now() if number % 2 else None
            requests.append(
                {**filed[number % FILED], **own, "reference": f"DSR/2027/{number}"}
                | {"due_on": now().date() + timedelta(number % 90 - 10)}
                | {"promoted_at": closed_at, "purged_at": closed_at}
            )
            verdict = "passed" if number % 7 else "inconclusive"
            jobs.append(
                {**job, "position": own["position"], "id": own["job_id"], "request_id": own["id"]}
                | {"state": "succeeded", "verdict": verdict}
            )
            outcome = {"verdict": verdict, "summary": "", "envelope": {}}
            reports.append({"request_id": own["id"], "job_id": own["job_id"], **outcome})
            subject = {"model": model.name, "request": own["id"]}
            log.record(db, log.SERVICE, "job.succeeded", **subject, verdict=verdict)
        db.execute(insert(UnlearnRequest.__table__), requests)
        db.execute(insert(Job.__table__), jobs)
        db.execute(insert(Report), reports)
        db.connection().exec_driver_sql("ANALYZE")  # as autovacuum would have


def _fetch(http: httpx.Client, path: str, words: str) -> None:
    assert words in http.get(path).text, path


def lists(bench: Bench) -> Iterator[Row]:
    with Stack() as stack, bench.server(stack) as server:
        _fill(server)
        server.http.post("/console/sign-in", data={"token": TOKEN})
        times = medians(*(partial(_fetch, server.http, *each) for each in LISTS.values()), runs=21)
    for work, taken in zip(LISTS, times, strict=True):
        yield Row(work, shown(taken), shown(TARGET_SECONDS), taken / TARGET_SECONDS, at_most=1)
