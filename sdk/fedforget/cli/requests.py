"""Filing a request and seeing it through."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fedforget import connect
from fedforget.cli.cases import file_cases
from fedforget.cli.output import AsJson, named_values, print_json, show, show_all
from fedforget.errors import FedforgetError
from fedforget.protocol.api.requests import Purge
from fedforget.protocol.parameters import Method
lazy from fedforget.id_files import read_ids

commands = typer.Typer()

Day = Annotated[datetime | None, typer.Option(formats=["%Y-%m-%d"])]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen.")]
Wait = Annotated[bool, typer.Option("--wait", help="Until the job ends. Exits 1 if it fails.")]
Reason = Annotated[str, typer.Option()]
SetAside = Annotated[
    bool, typer.Option("--set-aside-rounds", help="Leave out rounds recorded since the job began.")
]


def _show_request(request: Any, wait: bool, as_json: bool) -> None:
    try:
        if wait:
            request.wait()
    finally:
        show(request.info, as_json, hide=("parameters", "progress", "created_at"))


def _scope(
    clients: list[str],
    classes: list[str] | None,
    subjects: list[str] | None,
    subjects_file: Path | None,
    ids_file: Path | None,
    column: str | None,
) -> dict[str, Any]:
    def read(path: Path) -> list[str]:

        return read_ids(path, column)

    kinds = sum(map(bool, (classes, subjects, subjects_file, ids_file)))
    if kinds == 1 and (subjects or subjects_file) and len(clients) <= 1:
        people = read(subjects_file) if subjects_file else subjects
        return {"client": next(iter(clients), None), "subjects": people}
    if kinds == 1 and ids_file and len(clients) == 1:
        return {"client": clients[0], "ids": read(ids_file)}
    if (kinds, bool(clients)) == (0, True) or (kinds == 1 and classes and not clients):
        return {"clients": clients or None, "classes": classes}
    raise FedforgetError(
        "Give --client, or one --client with --ids-file, or --class; or --subject or "
        "--subjects-file, with at most one --client."
    )


@commands.command()
def forget(
    model: str,
    client: Annotated[list[str] | None, typer.Option(help="Repeat it for several.")] = None,
    ids_file: Annotated[Path | None, typer.Option(help="Only these records of --client.")] = None,
    subject: Annotated[
        list[str] | None, typer.Option(help="A person. Repeat it for several.")
    ] = None,
    subjects_file: Annotated[
        Path | None, typer.Option(help="People, as --ids-file has ids.")
    ] = None,
    id_column: Annotated[str | None, typer.Option(help="Its heading, or its number.")] = None,
    classes: Annotated[list[str] | None, typer.Option("--class", help="Name or index.")] = None,
    cases: Annotated[Path | None, typer.Option(help="A table with a row for each case.")] = None,
    method: Method = "auto",
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="A method's parameter, as NAME=VALUE.")
    ] = None,
    reason: str | None = None,
    reference: Annotated[str | None, typer.Option(help="Your own case number.")] = None,
    ground: str | None = None,
    received_on: Day = None,
    urgent: Annotated[bool, typer.Option("--urgent", help="Ahead of the schedule.")] = False,
    hold_training: Annotated[bool, typer.Option("--hold-training")] = False,
    promote_on_pass: Annotated[bool, typer.Option("--promote-on-pass")] = False,
    set_aside_rounds: SetAside = False,
    dry_run: DryRun = False,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Ask for clients, people, some of a client's records, or classes to be forgotten."""
    request: dict[str, Any] = {
        "method": method,
        "parameters": named_values(settings),
        "reason": reason,
        "reference": reference,
        "ground": ground,
        "received_on": received_on and received_on.date(),
        "urgent": urgent or None,
        "hold_training": hold_training,
        "promote_on_pass": promote_on_pass,
        "set_aside_rounds": set_aside_rounds,
    }
    if cases:
        if client or classes or subject or subjects_file or ids_file or id_column:
            raise FedforgetError("With --cases, the file says what is to be forgotten.")
        file_cases(model, cases, request, dry_run=dry_run, wait=wait, as_json=as_json)
        return
    request |= _scope(client or [], classes, subject, subjects_file, ids_file, id_column)
    handle = connect().model(model)
    if not dry_run:
        _show_request(handle.forget(**request), wait, as_json)
    elif as_json:
        print_json(handle.preflight(**request))
    else:
        preflight = handle.preflight(**request)
        show_all(preflight.methods, False, "method available seconds missing")
        if not preflight.is_measured:
            show({"times": "guesses, until a worker is free to time the model"}, False)
        if preflight.matches is not None:
            show_all(preflight.matches, False, "client records")
        show({"audit lacks": preflight.audit_missing}, False)


@commands.command()
def status(request: str, wait: Wait = False, as_json: AsJson = False) -> None:
    """Show a request."""
    _show_request(connect().request(request), wait, as_json)


@commands.command()
def requests(
    model: str | None = None,
    state: Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]
    | None = None,
    due_by: Day = None,
    overdue: Annotated[bool, typer.Option("--overdue")] = False,
    job: Annotated[str | None, typer.Option(help="Only this job's batch.")] = None,
    as_json: AsJson = False,
) -> None:
    """List requests."""
    day = due_by.date() if due_by else None
    found = connect().requests(model=model, state=state, due_by=day, overdue=overdue, job=job)
    columns = "id model granularity method state verdict due_on promoted_at purged_at"
    show_all((request.info for request in found), as_json, columns)


@commands.command()
def download(
    request: str,
    out: Path,
    frozen: Annotated[bool, typer.Option(help="With the frozen tensors.")] = True,
) -> None:
    """Save a request's checkpoint."""
    connect().request(request).download(out, frozen=frozen)


@commands.command()
def cancel(request: str, as_json: AsJson = False) -> None:
    """Withdraw a request."""
    _show_request(connect().request(request).cancel(), False, as_json)


@commands.command()
def expedite(request: str, wait: Wait = False, as_json: AsJson = False) -> None:
    """Mark a request urgent: its batch no longer waits for the schedule."""
    _show_request(connect().request(request).expedite(), wait, as_json)


@commands.command()
def retry(request: str, wait: Wait = False, as_json: AsJson = False) -> None:
    """Run a request again with its batch, from the model as it is now."""
    _show_request(connect().request(request).retry(), wait, as_json)


@commands.command()
def promote(
    request: str,
    override_reason: Annotated[str | None, typer.Option(help="If it did not pass.")] = None,
    set_aside_rounds: SetAside = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Make a request's result the model's head."""
    handle = connect().request(request)
    promotion = handle.promote(
        override_reason=override_reason, set_aside_rounds=set_aside_rounds, dry_run=dry_run
    )
    show(promotion, as_json)


def _for_a_batch(purge: Purge) -> str:
    return f", for a batch of {purge.batch_size} requests" if purge.batch_size > 1 else ""


@commands.command()
def purge(
    request: str,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Destroy what a promoted request's data, and its batch's, went into. This cannot be undone."""
    handle = connect().request(request)
    if not (yes or dry_run):
        preview = handle.purge(dry_run=True)
        items = (
            ", ".join(f"{i.count} {i.kind}" for i in preview.destroyed_in_all) or "its free text"
        )
        typer.confirm(f"Destroy for good{_for_a_batch(preview)}: {items}?", abort=True, err=True)
    done = handle.purge(dry_run=dry_run)
    if as_json:
        print_json(done)
        return
    print(f"{'Would destroy' if dry_run else 'Destroyed'}{_for_a_batch(done)}:")
    show_all(done.destroyed_in_all, False, "kind count bytes")
    print("\nRemains:")
    show_all(done.remains, False, "what why")
    print("\nWho has had an affected checkpoint:")
    show_all(done.recipients, False, "actor checkpoint_id last_at")


@commands.command()
def extend(
    request: str,
    months: Annotated[int, typer.Option(min=1, max=2)],
    reason: Reason,
    as_json: AsJson = False,
) -> None:
    """Extend a request's legal deadline."""
    _show_request(connect().request(request).extend(months, reason), False, as_json)


@commands.command()
def legal_hold(
    request: str,
    reason: Reason,
    release: Annotated[bool, typer.Option("--release")] = False,
    as_json: AsJson = False,
) -> None:
    """Stop all purges of a request's model, or allow them again."""
    _show_request(connect().request(request).set_legal_hold(not release, reason), False, as_json)
