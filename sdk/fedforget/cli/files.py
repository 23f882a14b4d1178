"""Commands on the user's own checkpoint files."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fedforget.cli.output import AsJson, show
lazy from fedforget.checkpoints import converting

commands = typer.Typer()


@commands.command()
def convert(
    file: Annotated[Path, typer.Argument(help="A checkpoint, or a Hugging Face folder.")],
    out: Annotated[
        Path, typer.Argument(help=".safetensors for plain keys; .pt, .ckpt, .npz; or a folder.")
    ],
    like: Annotated[
        Path | None, typer.Option(help="The same model: gives names, order, types and form.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Convert a checkpoint, without running anything in it.

    Nothing that the --like file learned is kept. An average of its weights is restarted from the
    new ones, and its other tensors are dropped. Both are listed.

    With a model's or an adapter's folder as --like, OUT may be a new folder for `from_pretrained`.
    """

    weights, changes = converting.convert(file, out, like)
    show({"saved": str(out), "tensors": len(weights), **asdict(changes)}, as_json)
