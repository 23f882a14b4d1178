"""Finding requests among many."""

from sqlalchemy import Select

from fedforget.protocol.api.requests import RequestFilters
from fedforget_server.access.callers import Caller
from fedforget_server.core.database import now
from fedforget_server.erasures.lookup import visible_to
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import UnlearnRequest

IS_OPEN = ~UnlearnRequest.cancelled & UnlearnRequest.purged_at.is_(None)


def matching(caller: Caller, filters: RequestFilters) -> Select[UnlearnRequest]:
    query = visible_to(caller)
    if filters.model:
        query = query.filter_by(model_name=filters.model)
    if filters.reference:
        query = query.filter_by(reference=filters.reference)
    if filters.job:
        query = query.filter_by(job_id=filters.job)
    if filters.search:
        found = UnlearnRequest.reference.icontains(filters.search, autoescape=True)
        if filters.search.startswith("req_"):  # or a search for "re" would match every id
            found |= UnlearnRequest.id.startswith(filters.search, autoescape=True)
        query = query.where(found)
    if filters.due_from:
        query = query.where(IS_OPEN, UnlearnRequest.due_on >= filters.due_from)
    if filters.due_by:
        query = query.where(IS_OPEN, UnlearnRequest.due_on <= filters.due_by)
    if filters.overdue:
        query = query.where(IS_OPEN, UnlearnRequest.due_on < now().date())
    if filters.state:
        query = query.filter_by(cancelled=filters.state == "cancelled")
    if filters.state and filters.state != "cancelled":
        query = query.where(UnlearnRequest.job.has(Job.state == filters.state))
    return query
