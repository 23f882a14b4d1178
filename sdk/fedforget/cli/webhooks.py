"""`fedforget webhook`."""

import typer

from fedforget import connect
from fedforget.cli.output import AsJson, show, show_all

commands = typer.Typer(help="Allow, list and remove webhook destinations.", no_args_is_help=True)


@commands.command()
def add(url: str, as_json: AsJson = False) -> None:
    """Allow a destination. Its secret is shown only once."""
    show(connect().add_webhook(url), as_json)


@commands.command("list")
def list_webhooks(as_json: AsJson = False) -> None:
    """List destinations."""
    show_all(connect().webhooks(), as_json, "id url failures disabled")


@commands.command()
def remove(webhook_id: str) -> None:
    """Stop calling a destination."""
    connect().remove_webhook(webhook_id)
