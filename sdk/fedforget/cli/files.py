"""Commands on the user's own checkpoint files."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fedforget.cli.output import AsJson, show

commands = typer.Typer()


@commands.command()
def convert(
    file: Path,
    out: Annotated[Path, typer.Argument(help=".safetensors for plain keys; or .pt, .ckpt, .npz.")],
    like: Annotated[
        Path | None, typer.Option(help="The same model: gives names, order, types and form.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Convert a checkpoint, without running anything in it.

    Nothing that the --like file learned is kept. An average of its weights is restarted from the
    new ones, and its other tensors are dropped. Both are listed.
    """
    from fedforget.checkpoints import converting

    weights, changes = converting.convert(file, out, like)
    show({"saved": str(out), "tensors": len(weights), **asdict(changes)}, as_json)
