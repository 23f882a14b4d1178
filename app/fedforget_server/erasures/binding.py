"""Having sites find the records and people that requests name, before a job rests on them."""

from collections.abc import Callable

from fedforget.errors import FedforgetError
from fedforget.protocol.marks import Bound
from fedforget.protocol.orders import Binding
from fedforget_server.core.backend import Backend
from fedforget_server.erasures import people
from fedforget_server.erasures.lifecycle import Lease
from fedforget_server.erasures.lookup import get_request
from fedforget_server.registry import clients, datasets, exclusions
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Model
from fedforget_server.sites import enrolment, orders

# Has a remote site find the records with these names. It gives the site's answer and its number of
# records, or None if the site is absent.
AskToBind = Callable[[str, frozenset[str]], tuple[Binding, int] | None]


def bind_waiting(backend: Backend, lease: Lease, model: Model, ask: AskToBind) -> None:
    """Raises if the job's own request names something that is nowhere."""
    datasets.bind_exclusions(backend, model)
    with backend.read() as db:
        own_id, in_force = lease.job(db).request_id, exclusions.in_force(db, model.name)
        hosted = datasets.by_name(db, model.name, "client")
        remote = orders.remote_clients(db, model.name) - hosted.keys()
    for row in in_force:
        if not (row.client and row.unbound) or row.promoted_checkpoint_id:
            continue
        answer = ask(row.client, frozenset(row.unbound)) if row.client in remote else None
        if answer or row.client in hosted:
            fault = _bind(
                backend, lease, row.id, answer, exclusions.marks_known(in_force, row.client)
            )
            if fault and row.request_id == own_id:
                raise FedforgetError(fault)
    waiting = {
        row.request_id for row in in_force if row.names_people and not row.promoted_checkpoint_id
    }
    if waiting and (unknown := _note_people(backend, lease, waiting)):
        raise FedforgetError(f"{unknown} of the people have no record at any site that was asked.")


def _bind(
    backend: Backend,
    lease: Lease,
    exclusion_id: int,
    answer: tuple[Binding, int] | None,
    known: Bound,
) -> str | None:
    with backend.write() as db:
        job, row = lease.job(db), db.get_one(Exclusion, exclusion_id)
        [client] = clients.require(db, job.model_name, [row.client or ""])
        why = answer and not row.names_people and enrolment.why_rows_may_have_moved(client, *answer)
        if why:
            return (
                f'Site "{client.name}" has only row numbers for ids, and {why}, so they may '
                "mean other records. Start it on the right file and retry; or give its "
                "records ids of their own, and file the request with those."
            )
        exclusions.bind(row, answer[0] if answer else Binding({}, False, None), known)
        if not row.unbound or row.names_people:
            return None
        if row.request_id == job.request_id:
            job.unmatched = row.unbound
        return f'{len(row.unbound)} of the ids match no record at site "{client.name}".'


def _note_people(backend: Backend, lease: Lease, request_ids: set[str]) -> int:
    """How many of those that the job's own request names are nowhere."""
    with backend.write() as db:
        job = lease.job(db)
        for request in (get_request(db, each) for each in request_ids):
            people.note_matches(request)
            if request.id == job.request_id:
                job.unmatched = people.found_nowhere(request.exclusions)
        return len(job.unmatched)
