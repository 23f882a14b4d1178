"""The list of requests, and acting on several at once."""

from typing import Annotated, Any, Literal

from fastapi import Query, Response
from pydantic import Field
from sqlalchemy import case, func, select
from sqlalchemy.orm import Session

from fedforget.protocol.api.common import Id, In
from fedforget.protocol.api.requests import ExtensionIn, LegalHoldIn, RequestFilters
from fedforget_server.access.callers import Caller
from fedforget_server.api import actions
from fedforget_server.console import pages, statuses, wording
from fedforget_server.console.choices import model_names
from fedforget_server.console.rows import rows_of
from fedforget_server.console.visitors import Filing, Reading, Visitor
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.database import now
from fedforget_server.core.problems import InvalidError, RefusalError
from fedforget_server.erasures import search
from fedforget_server.erasures.lookup import visible_to
from fedforget_server.erasures.tables.requests import UnlearnRequest

router = pages.page_router()

PAGE_SIZE = 50
FILTERS = ("search", "model", "due_from", "due_by", "job")
ATTENTION, OPEN, CLOSED = range(3)
VIEWS = {"all": "All", "attention": "Need attention", "open": "Open", "closed": "Closed"}

View = Literal["all", "attention", "open", "closed"]
PageNumber = Annotated[int, Query(ge=1, le=10**6)]


class Selection(In):
    selected: list[Id] = Field(max_length=PAGE_SIZE)
    action: Literal["extend-1", "extend-2", "hold", "release"]


@router.get("/requests")
def list_page(
    visitor: Reading, backend: BackendDep, view: View = "all", page: PageNumber = 1
) -> Response:
    return _page(visitor, backend, view, page)


@router.post("/requests")
def act_on_selected(
    visitor: Filing, backend: BackendDep, view: View = "all", page: PageNumber = 1
) -> Response:
    """Each request is a case of its own, so one that is refused does not stop the others."""
    try:
        selected = list(dict.fromkeys(visitor.form.getlist("selected")))
        if not selected:
            raise InvalidError("none-selected", "Tick at least one request.")
        chosen = Selection.model_validate({"selected": selected, **visitor.given("action")})
        body = _body(chosen, visitor.given("reason"))
    except wording.REFUSALS as refusal:
        status, message = wording.explain(refusal)
        return _page(visitor, backend, view, page, status, error=message)
    refused = {}
    for request_id in chosen.selected:
        try:
            if isinstance(body, ExtensionIn):
                actions.extend_deadline(request_id, body, visitor.caller, backend)
            else:
                actions.set_legal_hold(request_id, body, visitor.caller, backend)
        except RefusalError as refusal:
            refused[request_id] = wording.explain(refusal)[1]
    return _page(visitor, backend, view, page, tried=len(selected), refused=refused)


def _body(chosen: Selection, reason: dict[str, str]) -> ExtensionIn | LegalHoldIn:
    if months := {"extend-1": 1, "extend-2": 2}.get(chosen.action):
        return ExtensionIn.model_validate({"months": months, **reason})
    return LegalHoldIn.model_validate({"held": chosen.action == "hold", **reason})


def _page(
    visitor: Visitor, backend: Backend, view: View, page: int, status: int = 200, **values: Any
) -> Response:
    query = visitor.request.query_params
    given = {name: value for name in FILTERS if (value := query.get(name, "").strip())}
    with backend.read() as db:
        try:
            filters = RequestFilters.model_validate(given)
            values |= _listing(db, visitor.caller, filters, view, page)
        except wording.REFUSALS as refusal:
            status, values["error"] = wording.explain(refusal)
        names = model_names(db, visitor.caller)
        first = visible_to(visitor.caller).with_only_columns(UnlearnRequest.id).limit(1)
        if db.scalar(first) is None:
            return visitor.page("welcome", models=names)
    return visitor.page(
        "requests", status, given=given, views=VIEWS, view=view, page=page, models=names, **values
    )


def _listing(
    db: Session, caller: Caller, filters: RequestFilters, view: View, page: int
) -> dict[str, Any]:
    """What needs attention, then the other open requests, each by due date; then closed ones."""
    rank = case(
        (statuses.needs_attention(now().date()), ATTENTION), (search.IS_OPEN, OPEN), else_=CLOSED
    )
    due_on = case((search.IS_OPEN, UnlearnRequest.due_on))
    found = (
        search.matching(caller, filters)
        .join(UnlearnRequest.job)
        .outerjoin(UnlearnRequest.report)
        .with_only_columns(
            UnlearnRequest.position,
            rank.label("rank"),
            due_on.label("due_on"),
            maintain_column_froms=True,
        )
        .subquery()
    )
    in_view = {
        "all": found.c.rank >= ATTENTION,
        "attention": found.c.rank == ATTENTION,
        "open": found.c.due_on.is_not(None),
        "closed": found.c.due_on.is_(None),
    }
    counts = db.execute(
        select(*(func.count().filter(c).label(v) for v, c in in_view.items()))
    ).one()
    # Only positions are sorted, and only the page's rows are then read whole.
    in_order = select(found.c.position).order_by(
        found.c.rank, found.c.due_on.nulls_first(), found.c.position.desc()
    )
    positions = db.scalars(
        in_order.where(in_view[view]).offset((page - 1) * PAGE_SIZE).limit(PAGE_SIZE)
    ).all()
    shown = db.scalars(select(UnlearnRequest).where(UnlearnRequest.position.in_(positions)))
    return {
        "rows": rows_of(db, sorted(shown, key=lambda request: positions.index(request.position))),
        "counts": counts._asdict(),
        "has_more": counts._asdict()[view] > page * PAGE_SIZE,
    }
