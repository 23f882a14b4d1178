"""The server's commands. They join `fedforget` through an entry point, and import when run."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fedforget.cli.output import AsJson
lazy from fedforget_commands import backups, serving
lazy from fedforget_commands.demo import story
lazy from fedforget_server.erasures.lifecycle import QUEUES

commands = typer.Typer()

Home = Annotated[Path | None, typer.Option(help="Default: ~/.fedforget.")]


@commands.command()
def serve(
    home: Home = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
) -> None:
    """Run the coordinator. With no settings, also its database, store and worker."""

    with serving.opened(home) as backend:
        serving.serve(backend, host, port)


@commands.command()
def worker(
    queue: Annotated[
        Literal["gpu", "cpu"] | None,
        typer.Option(envvar="FEDFORGET_QUEUE", help="Only jobs that train, or only the rest."),
    ] = None,
) -> None:
    """Run jobs from the broker, one at a time, on a GPU if there is one."""

    with serving.opened() as backend:
        serving.work(backend, [name for name in QUEUES if name.endswith(queue or "")])


@commands.command()
def backup(folder: Path, home: Home = None) -> None:
    """Copy the database and the store into a new folder. The service may keep running."""

    with serving.opened(home) as backend:
        backups.back_up(backend, folder)


@commands.command()
def restore(folder: Path, home: Home = None) -> None:
    """Fill a new database and store from a backup."""

    with serving.opened(home) as backend:
        backups.restore(folder, backend)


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

    story.run(dataset, data_dir.expanduser(), out, as_json)
