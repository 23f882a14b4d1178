"""Looking at models, and managing them."""

from pathlib import Path
from typing import Annotated

import typer

from fedforget import connect
from fedforget.cli.output import AsJson, show, show_all

commands = typer.Typer()


@commands.command()
def models(name: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False) -> None:
    """List models, or show one."""
    if name:
        show(connect().model(name).info, as_json, hide=("spec",))
    else:
        show_all(connect().models(), as_json, "name head_checkpoint_id created_at")


@commands.command()
def clients(model: str, as_json: AsJson = False) -> None:
    """List a model's clients, with their pseudonyms."""
    columns = "name pseudonym rounds examples site forgotten exclusions_acknowledged"
    show_all(connect().model(model).clients(), as_json, columns)


@commands.command()
def checkpoints(model: str, as_json: AsJson = False) -> None:
    """List a model's checkpoints."""
    show_all(connect().model(model).checkpoints(), as_json, "id kind parent_id purged created_at")


@commands.command()
def download_head(model: str, out: Path) -> None:
    """Save the weights that training goes on from."""
    connect().model(model).download_head(out)


@commands.command()
def upload_checkpoint(model: str, file: Path, as_json: AsJson = False) -> None:
    """Store weights made elsewhere, to audit with --method external."""
    show(connect().model(model).upload_checkpoint(file), as_json)


@commands.command()
def readmit(model: str, client: str, reason: Annotated[str, typer.Option()]) -> None:
    """Let a forgotten client train again."""
    connect().model(model).readmit(client, reason)


@commands.command()
def retention(
    model: str, keep_deltas: Annotated[bool, typer.Option("--keep-deltas/--drop-deltas")]
) -> None:
    """Keep raw deltas, or drop each once it is folded."""
    connect().model(model).set_retention(keep_deltas=keep_deltas)
