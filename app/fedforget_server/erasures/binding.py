"""Having sites find the records and people that requests name, before a job rests on them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from fedforget.errors import FedforgetError
from fedforget.protocol.api.requests import MOST_IDS
from fedforget.protocol.marks import FINGERPRINT, Bound
from fedforget.protocol.orders import Binding
from fedforget_server.core.backend import Backend
from fedforget_server.erasures import batches, lifecycle, lookup, people
from fedforget_server.erasures.lifecycle import Lease
from fedforget_server.registry import clients, datasets, exclusions
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Model
from fedforget_server.sites import enrolment, orders

Answer = tuple[Binding, int]  # with the site's number of records
# Has a remote site find the records with these names. It gives None if the site is absent.
AskToBind = Callable[[str, frozenset[str]], Answer | None]


@dataclass(frozen=True)
class Fault:
    error: str
    unmatched: list[str] = field(default_factory=list)


def bind_waiting(backend: Backend, lease: Lease, model: Model, ask: AskToBind) -> None:
    """A request that names something which is nowhere fails by itself. If all do, this raises."""
    datasets.bind_exclusions(backend, model)
    with backend.read() as db:
        in_force, hosted = (
            exclusions.in_force(db, model.name),
            datasets.by_name(db, model.name, "client"),
        )
        remote = orders.remote_clients(db, model.name) - hosted.keys()
    waiting = [row for row in in_force if not row.promoted_checkpoint_id]
    unbound = defaultdict[str, list[Exclusion]](list)
    for row in waiting:
        if row.client and row.unbound:
            unbound[row.client].append(row)
    faults: dict[str, Fault] = {}
    for client, rows in unbound.items():
        answers: dict[int, Answer | None] = {row.id: None for row in rows if client in hosted}
        answers.update(_answers(ask, client, rows) if client in remote else ())
        if answers:
            faults |= _bind(
                backend, lease, client, answers, exclusions.marks_known(in_force, client)
            )
    has_people = any(row.names_people for row in waiting)
    if (faults or has_people) and (error := _fail_the_faulty(backend, lease, faults)):
        raise FedforgetError(error)


def _answers(ask: AskToBind, client: str, rows: list[Exclusion]) -> Iterator[tuple[int, Answer]]:
    """One order serves many requests. Each gets what the site would have said of it alone."""
    for group in _in_orders(rows):
        if not (answer := ask(client, frozenset(name for row in group for name in row.unbound))):
            return
        binding, records = answer
        owners = defaultdict[str, set[str]](set)
        for name, marks in binding.marks.items():
            for mark in marks:
                owners[mark].add(name)
        for row in group:
            names = frozenset(row.unbound)
            found = {name: binding.marks[name] for name in names if name in binding.marks}
            values = (
                mark for own in found.values() for mark in own if mark.startswith(FINGERPRINT)
            )
            if all(owners[mark] <= names for mark in values):
                counts = {name: binding.counts[name] for name in found if name in binding.counts}
                yield row.id, (replace(binding, marks=found, counts=counts), records)
            # Equal values mark a record only if all who have them go, and the other may yet stay.
            elif alone := ask(client, names):
                yield row.id, alone


def _in_orders(rows: list[Exclusion]) -> Iterator[list[Exclusion]]:
    """No order names more than one request may."""
    group, size = list[Exclusion](), 0
    for row in rows:
        if size + len(row.unbound) > MOST_IDS:
            yield group
            group, size = [], 0
        group.append(row)
        size += len(row.unbound)
    yield group


def _bind(
    backend: Backend, lease: Lease, name: str, answers: dict[int, Answer | None], known: Bound
) -> dict[str, Fault]:
    """A hosted site has been searched already, and has no answer."""
    faults = {}
    with backend.write(lease.model_name) as db:
        model_name = lease.job(db).model_name
        [client] = clients.require(db, model_name, [name])
        for row in exclusions.in_force_from(db, model_name, min(answers)):
            if row.id not in answers:
                continue
            answer = answers[row.id]
            if (
                why := answer
                and not row.names_people
                and enrolment.why_rows_may_have_moved(client, *answer)
            ):
                faults[row.request_id] = Fault(
                    f'Site "{name}" has only row numbers for ids, and {why}, so they may '
                    "mean other records. Start it on the right file and retry; or give its "
                    "records ids of their own, and file the request with those."
                )
                continue
            exclusions.bind(row, answer[0] if answer else Binding({}, False, None), known)
            if row.unbound and not row.names_people:
                error = f'{len(row.unbound)} of the ids match no record at site "{name}".'
                faults[row.request_id] = Fault(error, row.unbound)
    return faults


def _fail_the_faulty(backend: Backend, lease: Lease, faults: dict[str, Fault]) -> str | None:
    """The error of the job itself, if it is left with nothing else to do."""
    with backend.write(lease.model_name) as db:
        job = lease.job(db)
        for request in lookup.unpromoted(db, job.model_name, lookup.WITH_EXCLUSIONS):
            fault = faults.get(request.id)
            if request.subject_count:
                people.note_matches(request)
                if unknown := people.found_nowhere(request.exclusions):
                    error = (
                        f"{len(unknown)} of the people have no record at any site that was asked."
                    )
                    fault = Fault(error, unknown)
            if fault and request.job_id == job.id:
                own = batches.split_off(db, request)
                own.unmatched = fault.unmatched
                if own is job:
                    return fault.error
                lifecycle.fail(db, own, fault.error)
    return None
