"""`fedforget token`."""

from typing import Annotated, Literal

import typer

from fedforget import connect
from fedforget.cli.output import AsJson, show, show_all

commands = typer.Typer(help="Issue, list and revoke tokens.", no_args_is_help=True)


@commands.command()
def create(
    role: Literal["admin", "operator", "officer", "auditor", "site"],
    model: Annotated[list[str] | None, typer.Option(help="Default: every model.")] = None,
    client: Annotated[str | None, typer.Option(help="For a site.")] = None,
    label: str | None = None,
    days: int = 365,
    as_json: AsJson = False,
) -> None:
    """Issue a token. It is shown only once."""
    show(connect().create_token(role, models=model, client=client, label=label, days=days), as_json)


@commands.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List tokens, without their secrets."""
    show_all(connect().tokens(), as_json, "id role label models client expires_at revoked")


@commands.command()
def revoke(token_id: str, as_json: AsJson = False) -> None:
    """Revoke a token, by its id."""
    show(connect().revoke_token(token_id), as_json)
