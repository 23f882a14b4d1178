"""Fetching evidence, and checking it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fedforget import connect
from fedforget.cli.output import AsJson, print_json, show_all
from fedforget.errors import VerificationError
lazy from fedforget.client.transport import path_of
lazy from fedforget.evidence.verification import NotComparedError, verify_file

commands = typer.Typer()


@commands.command()
def report(request: str, out: Path) -> None:
    """Save a request's report: .json is signed, .html is for reading."""
    connect().request(request).download_report(out)


@commands.command()
def bundle(request: str, out: Path) -> None:
    """Save a request's report, purge receipt and own events, with the keys, as one zip."""

    connect().transport.download(path_of("unlearn-requests", request, "evidence"), out)


@commands.command()
def log(
    model: str | None = None,
    request: str | None = None,
    client: str | None = None,
    actor: str | None = None,
    action: str | None = None,
    since: Annotated[str | None, typer.Option(help="ISO 8601; UTC unless it says.")] = None,
    until: str | None = None,
    as_json: AsJson = False,
) -> None:
    """Search the audit log."""
    events = connect().audit_log(
        model=model,
        request=request,
        client=client,
        actor=actor,
        action=action,
        since=since,
        until=until,
    )
    show_all(events, as_json, "seq time actor action model request")


@commands.command()
def export_log(out: Path) -> None:
    """Save the whole log: .jsonl to verify, .csv to read."""
    connect().export_log(out)


@commands.command()
def log_head(out: Path) -> None:
    """Save the log's signed head, to keep outside the service."""
    out.write_text(json.dumps(connect().log_head()))


@commands.command()
def key(rotate: Annotated[bool, typer.Option("--rotate", help="Make a new one.")] = False) -> None:
    """Print the public signing keys."""
    service = connect()
    print(service.rotate_signing_key() if rotate else service.signing_keys(), end="")


@commands.command()
def verify(
    evidence: Annotated[Path, typer.Argument(help="A report, receipt, log export or bundle.")],
    key: Annotated[Path, typer.Option(help="The service's public keys, as PEM.")],
    checkpoint: Annotated[Path | None, typer.Option(help="The file that it is about.")] = None,
    kept: Annotated[
        list[Path] | None, typer.Option(help="An earlier head or report that the log must hold.")
    ] = None,
    scope: Annotated[Path | None, typer.Option(help="The request's scope and salt.")] = None,
    log: Annotated[
        Path | None, typer.Option(help="A later export of the whole log, to compare it with.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check evidence, offline. Exits 0 only if every check was made and held. See its verdict."""

    try:
        verified = verify_file(
            evidence, key, checkpoint=checkpoint, kept=kept or (), scope=scope, log=log
        )
    except VerificationError as error:
        if as_json:
            genuine = None if isinstance(error, NotComparedError) else False
            print_json({"genuine": genuine, "error": str(error)})
        raise
    if as_json:
        print_json({"genuine": True, **asdict(verified)})
    else:
        print(*verified.checks, sep="\n")
        if verified.verdict:
            print(f"Its verdict is: {verified.verdict}.")
