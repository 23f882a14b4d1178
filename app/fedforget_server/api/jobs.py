from fastapi import APIRouter
from sqlalchemy import select

from fedforget.protocol.api.common import Id
from fedforget.protocol.api.requests import JobOut
from fedforget_server.access.callers import Reader
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.problems import NotFoundError
from fedforget_server.erasures.tables.jobs import Job

router = APIRouter(tags=["requests"])


@router.get("/jobs/{job_id}")
def get_job(job_id: Id, caller: Reader, backend: BackendDep) -> JobOut:
    """One attempt at a batch of requests. `GET /unlearn-requests?job=` lists them."""
    with backend.read() as db:
        job = db.scalar(select(Job).filter_by(id=job_id))
    if job is None:
        raise NotFoundError("unknown-job", f'There is no job "{job_id}".')
    caller.check_model(job.model_name)
    return JobOut.model_validate(job)
