"""Finding a person's records, at whichever sites have them.

Each site that is asked gets an exclusion of its own. It is empty once the site has said that it
has no such record, and keeps the case open until the site has said anything.
"""

from collections.abc import Iterable, Sequence, Set
from typing import Any

from fedforget.protocol.api.requests import Match
from fedforget.protocol.marks import subject_mark
from fedforget.protocol.orders import Find
from fedforget.protocol.spec import listed
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import InvalidError
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import clients, datasets, exclusions
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Model
from fedforget_server.sites import questions
from fedforget_server.sites.orders import remote_clients


def exclusions_for(
    backend: Backend, indexes: datasets.Indexes, model: Model, words: dict[str, Any]
) -> list[Exclusion]:
    """Hosted sites are searched at once. Remote ones are asked when the job starts."""
    numbers = {subject_mark(model.id_key, number): number for number in words["subjects"]}
    with backend.read() as db:
        hosted, remote = datasets.by_name(db, model.name, "client"), remote_clients(db, model.name)
        earlier = exclusions.naming_people(db, model.name, numbers)
        known = clients.of_model(db, model.name)
        # A client that has left is not told who asked. One that is only leaving may yet stay.
        gone = exclusions.whole(db, model.name, promoted_only=True).clients
    holders = [n for n, client in known.items() if client.rounds or n in hosted or n in remote]
    asked = [words["client"]] if "client" in words else [n for n in holders if n not in gone]
    rows = [
        Exclusion(model_name=model.name, client=name, classes=[], records=dict.fromkeys(numbers))
        for name in sorted(asked)
    ]
    for row in rows:
        if row.client in hosted:
            found = indexes.of(model, hosted[row.client]).binding(numbers)
            exclusions.bind(row, found, exclusions.marks_known(earlier, row.client))
    if all(row.unbound and (row.client in hosted or row.client not in remote) for row in rows):
        raise InvalidError(
            "no-subjects",
            "No site can say whose its records are. Upload their data sets, or start their agents, "
            "with `subjects`. Nothing was accepted.",
        )
    if unknown := found_nowhere(rows):
        raise InvalidError(
            "unknown-subjects",
            f"No site that was asked has a record of {listed([numbers[n] for n in unknown], 100)}. "
            "Nothing was accepted.",
        )
    return rows


def found_nowhere(rows: Sequence[Exclusion]) -> list[str]:
    """The names of the people of whom every site has said that it has no record."""
    tables = [row.records or {} for row in rows]
    return [name for name in tables[0] if all(table[name] == [] for table in tables)]


def requests_with_strangers(in_force: Iterable[Exclusion]) -> set[str]:
    """Those that name someone who was found nowhere, perhaps by a mistyped number."""
    by_request: dict[str, list[Exclusion]] = {}
    for row in in_force:
        if row.names_people and not row.promoted_checkpoint_id:
            by_request.setdefault(row.request_id, []).append(row)
    return {request_id for request_id, rows in by_request.items() if found_nowhere(rows)}


def unanswered(rows: Iterable[Exclusion], leaving: Set[str]) -> list[str]:
    """The sites that have not said. One that is being forgotten whole no longer has to."""
    return sorted(
        {row.client or "" for row in rows if row.names_people and row.unbound} - {*leaving}
    )


def preview(backend: Backend, model_name: str, rows: Sequence[Exclusion]) -> list[Match]:
    """With what remote sites say now. One that has no `subjects` does not say."""
    silent = [row.client or "" for row in rows if row.unbound]
    answers = questions.ask(
        backend, model_name, silent, Find(marks=frozenset(rows[0].records or ()))
    )
    for row in rows:
        if (answer := answers.get(row.client or "")) and answer.has_subjects:
            row.matched = answer.examples
    return [Match(client=row.client or "", records=row.matched) for row in rows]


def note_matches(request: UnlearnRequest) -> None:
    """The request names only the sites that have the people's records, or may."""
    request.clients = sorted(request.scope.named_clients)
    request.record_count = sum(row.matched or 0 for row in request.exclusions)
