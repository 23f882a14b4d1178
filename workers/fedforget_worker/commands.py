"""The server's commands. They join `fedforget` through an entry point, and import when run."""

from pathlib import Path
from typing import Annotated

import typer

from fedforget.cli.output import AsJson

commands = typer.Typer()


@commands.command()
def serve(
    home: Annotated[Path | None, typer.Option(help="Default: ~/.fedforget.")] = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
) -> None:
    """Run the coordinator. With no settings, also its database, store and worker."""
    from fedforget_worker import serving

    serving.serve(serving.open_backend(**({"home": home} if home else {})), host, port)


@commands.command()
def worker() -> None:
    """Run jobs from the broker, on a GPU if there is one."""
    from fedforget_worker import serving

    serving.work(serving.open_backend())


@commands.command()
def demo(
    dataset: Annotated[
        str,
        typer.Option(
            help="digits, mnist, fashion-mnist, svhn, cifar10, cifar100, or a folder of images."
        ),
    ] = "digits",
    data_dir: Annotated[Path, typer.Option(help="For downloads.")] = Path("~/.cache/fedforget"),
    out: Path = Path("fedforget-demo"),
    as_json: AsJson = False,
) -> None:
    """Train a federation, forget parts of it, and compare with retraining."""
    from fedforget_worker.demo import story

    story.run(dataset, data_dir.expanduser(), out, as_json)
