"""Refusals, and the one place that turns errors into RFC 9457 responses."""

import errno
import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from minio.error import MinioException
from sqlalchemy.exc import DBAPIError, InternalError, OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from urllib3.exceptions import HTTPError

from fedforget.errors import FedforgetError
from fedforget.protocol.api.common import Problem
from fedforget_server.core.json_check import FAULTS_SHOWN

log = logging.getLogger(__name__)

PROBLEM_JSON = "application/problem+json"
LONGEST_FAULT = 300  # a fault can quote a key of any length
OUTAGES = (OperationalError, InternalError, OSError, MinioException, HTTPError)


class RefusalError(FedforgetError):
    status: HTTPStatus

    def __init__(self, code: str, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.code, self.headers = code, headers


class UnauthorizedError(RefusalError):
    status = HTTPStatus.UNAUTHORIZED


class ForbiddenError(RefusalError):
    status = HTTPStatus.FORBIDDEN


class NotFoundError(RefusalError):
    status = HTTPStatus.NOT_FOUND


class TooSlowError(RefusalError):
    status = HTTPStatus.REQUEST_TIMEOUT


class ConflictError(RefusalError):
    status = HTTPStatus.CONFLICT


class GoneError(RefusalError):
    status = HTTPStatus.GONE


class RangeError(RefusalError):
    status = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE


class InvalidError(RefusalError):
    status = HTTPStatus.UNPROCESSABLE_ENTITY


class TooManyError(RefusalError):
    status = HTTPStatus.TOO_MANY_REQUESTS


class UnavailableError(RefusalError):
    status = HTTPStatus.SERVICE_UNAVAILABLE


class FullError(RefusalError):
    status = HTTPStatus.INSUFFICIENT_STORAGE


def problem(
    status: int, code: str, detail: str, headers: Mapping[str, str] | None = None
) -> Response:
    body = Problem(
        type=f"urn:fedforget:problem:{code}",
        title=HTTPStatus(status).phrase,
        status=status,
        detail=detail.encode(errors="replace").decode(),
    )
    return JSONResponse(body.model_dump(), status, headers, PROBLEM_JSON)


def describe_faults(faults: Sequence[Mapping[str, Any]], skip: int = 0) -> str:
    """The first few of pydantic's errors. `skip` drops FastAPI's "body" or "query" from each."""
    return "; ".join(
        f"{'.'.join(map(str, fault['loc'][skip:]))[:LONGEST_FAULT] or 'request'}: "
        f"{fault['msg'].removeprefix('Value error, ')[:LONGEST_FAULT]}"
        for fault in faults[:FAULTS_SHOWN]
    )


def install(app: FastAPI) -> None:
    @app.exception_handler(RefusalError)
    async def refused(_: Request, error: RefusalError) -> Response:
        return problem(error.status, error.code, str(error), error.headers)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        return problem(422, "invalid-input", describe_faults(error.errors(), skip=1))

    @app.exception_handler(HTTPException)
    async def from_the_framework(request: Request, error: HTTPException) -> Response:
        # FastAPI calls whatever is raised while it reads a body a parsing error.
        if isinstance(error.__cause__, RefusalError):
            return await refused(request, error.__cause__)
        if isinstance(error.__cause__, OUTAGES):
            return await outage(request, error.__cause__)
        code = HTTPStatus(error.status_code).phrase.lower().replace(" ", "-")
        return problem(error.status_code, code, error.detail, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def cut_off(_: Request, __: ClientDisconnect) -> Response:
        return problem(400, "cut-off", "The upload was cut off. Nothing was stored.")

    async def outage(_: Request, error: Exception) -> Response:
        log.error("A backing service failed", exc_info=error)
        if _is_full(error):
            return problem(507, "disk-full", "The server's storage is full. Nothing was stored.")
        part = "database" if isinstance(error, DBAPIError) else "object store"
        return problem(503, "unavailable", f"The {part} is not available. Try again.")

    for kind in OUTAGES:
        app.add_exception_handler(kind, outage)

    @app.exception_handler(Exception)
    async def unexpected(_: Request, __: Exception) -> Response:
        return problem(500, "internal", "The server failed. Its log has the cause.")


def _is_full(error: Exception) -> bool:
    cause = getattr(error, "orig", error)
    return (
        getattr(cause, "errno", None) in {errno.ENOSPC, errno.EDQUOT}
        or getattr(cause, "sqlite_errorname", None) == "SQLITE_FULL"
        or getattr(cause, "sqlstate", None) == "53100"
        or getattr(cause, "code", None) == "XMinioStorageFull"
    )
