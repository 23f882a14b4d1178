"""`fedforget site`."""

import logging
import pkgutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import torch

from fedforget.errors import FedforgetError
lazy from fedforget.agent import SiteAgent
lazy from fedforget.client.tensors import read_records
lazy from fedforget.ml.models.records import InMemory, Records

commands = typer.Typer()


@commands.command()
def site(
    data: Annotated[
        str,
        typer.Option(
            envvar="FEDFORGET_SITE_DATA",
            help="A safetensors file of `inputs` and `labels`; or module:function, "
            "which returns a Dataset, (Dataset, ids), or a dict of SiteAgent's arguments.",
        ),
    ],
    allow: Annotated[
        list[str] | None,
        typer.Option(
            envvar="FEDFORGET_SITE_ALLOW", help="gradients or ascent: each can expose records."
        ),
    ] = None,
    log: Annotated[Path | None, typer.Option(help="A CSV file of what this site sends.")] = None,
) -> None:
    """Run a site's agent, with that site's token. Its records never leave this machine."""

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    arguments = _from_code(data) if _names_a_function(data) else _from_file(Path(data))
    options: dict[str, Any] = {"allow": allow or (), "log": log}
    agent = SiteAgent(**options | arguments)
    print(f"What it sends is noted in {agent.log.path}")
    print(f'Serving client "{agent.client}" of model "{agent.model}"', flush=True)
    agent.run()


def _names_a_function(data: str) -> bool:
    """A path may hold a colon too: `C:\\data\\x.safetensors`, or `C:x.safetensors`."""
    module, colon, function = data.partition(":")
    parts = f"{module}.{function}".split(".")
    is_a_file = data.lower().endswith(".safetensors") or Path(data).is_file()
    return bool(colon) and all(map(str.isidentifier, parts)) and not is_a_file


def _from_file(path: Path) -> dict[str, Any]:

    inputs, labels, ids, subjects = read_records(path)
    rows = torch.arange(len(labels))
    return {
        "dataset": Records(InMemory(inputs, labels), rows, 0 * rows),
        "ids": ids,
        "subjects": subjects,
    }


def _from_code(name: str) -> dict[str, Any]:
    sys.path.insert(0, "")
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FedforgetError(f'"{name}" cannot be loaded: {error}') from error
    made = function()
    if isinstance(made, dict):
        return made
    return dict(
        zip(
            ("dataset", "ids", "subjects"),
            made if isinstance(made, tuple) else [made],
            strict=False,
        )
    )
