"""Who is at the browser, and the form that they sent. A route states its rule by type."""

import hmac
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from starlette.datastructures import FormData

from fedforget_server.access import sessions
from fedforget_server.access.callers import ADMINS, OFFICERS, OPERATORS, READERS, Allow, Caller
from fedforget_server.console import pages
from fedforget_server.core.limits import allowance_of
from fedforget_server.core.problems import ForbiddenError

COOKIE = "fedforget_console"


@dataclass
class Visitor:
    request: Request
    caller: Caller
    csrf: str
    form: FormData = field(default_factory=FormData)

    @property
    def may_file(self) -> bool:
        return self.caller.role in OFFICERS.roles

    @property
    def may_operate(self) -> bool:
        return self.caller.role in OPERATORS.roles

    @property
    def is_admin(self) -> bool:
        return self.caller.role in ADMINS.roles

    def given(self, *names: str) -> dict[str, str]:
        """Those of the form's fields, or of the query's, that were filled in."""
        sent = self.form if self.request.method == "POST" else self.request.query_params
        values = ((name, sent.get(name)) for name in names)
        return {name: v.strip() for name, v in values if isinstance(v, str) and v.strip()}

    def page(self, template: str, status: int = 200, **values: Any) -> Response:
        return pages.render(self.request, template, status, **values)

    def go_to(self, page: str) -> Response:
        return pages.go_to(self.request, page)


def check_same_site(request: Request) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise ForbiddenError("cross-site", "This form was sent from another site.")


def _signed_in(rule: Allow) -> Callable[[Request], AsyncIterator[Visitor]]:
    """Routes take no `Form()` parameter: FastAPI would read it before the session is known."""

    async def visitor(request: Request) -> AsyncIterator[Visitor]:
        secret = request.cookies.get(COOKIE, "")
        caller = await READERS.let_in(request, secret, by=sessions.identify)
        csrf = hmac.digest(secret.encode(), b"csrf", "sha256").hex()
        request.state.visitor = found = Visitor(request, caller, csrf)
        rule.check(caller)
        if request.method != "POST":
            yield found
            return
        check_same_site(request)
        most_bytes = allowance_of(request).most_bytes
        async with request.form(max_files=1, max_part_size=most_bytes) as found.form:
            if not secrets.compare_digest(str(found.form.get("csrf")).encode(), csrf.encode()):
                raise ForbiddenError("bad-form", "This form is out of date. Load its page again.")
            yield found

    return visitor


Reading = Annotated[Visitor, Depends(_signed_in(READERS))]
Filing = Annotated[Visitor, Depends(_signed_in(OFFICERS))]
Operating = Annotated[Visitor, Depends(_signed_in(OPERATORS))]
Administering = Annotated[Visitor, Depends(_signed_in(ADMINS))]
