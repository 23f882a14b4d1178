from functools import partial

from fastapi import APIRouter

from fedforget.protocol.api.common import ModelName
from fedforget.protocol.api.drills import CheckIn, CheckOut
from fedforget.protocol.api.requests import FINISHED
from fedforget_server.access.callers import Caller, Operator, Reader
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.polling import Wait, poll
from fedforget_server.core.problems import NotFoundError
from fedforget_server.erasures import drills, lifecycle
from fedforget_server.registry.models import get_model

router = APIRouter(prefix="/models/{model}/check", tags=["models"])


def _show(backend: Backend, model: str, caller: Caller) -> CheckOut:
    with backend.read() as db:
        found = drills.latest(db, get_model(db, model, caller).name)
    if found is None:
        raise NotFoundError("no-check", f'Model "{model}" has not been checked yet.')
    return found


@router.post("", status_code=202)
def begin_check(
    model: ModelName,
    caller: Operator,
    backend: BackendDep,
    body: CheckIn = CheckIn(),  # noqa: B008 - FastAPI copies it
) -> CheckOut:
    """Find out whether someone could be erased today, and whether the result would be right."""
    with backend.write() as db:
        drills.begin(db, get_model(db, model, caller), body, caller.id)
    lifecycle.wake(backend, model)
    return _show(backend, model, caller)


@router.get("")
async def get_check(
    model: ModelName, caller: Reader, backend: BackendDep, wait: Wait = 0
) -> CheckOut:
    """The latest check. With `wait`, the answer comes as soon as it has ended."""
    look = partial(_show, backend, model, caller)
    return await poll(
        backend, lifecycle.drill_topic(model), look, lambda seen: seen.state in FINISHED, wait
    )
