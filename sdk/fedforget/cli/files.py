"""Commands on the user's own checkpoint files."""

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
    """Convert a checkpoint, without running anything in it."""
    from fedforget.checkpoints import converting

    weights = converting.convert(file, out, like)
    show({"saved": str(out), "tensors": len(weights)}, as_json)
