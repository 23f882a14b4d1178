"""`fedforget site`."""

import logging
import pkgutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedforget.errors import FedforgetError

commands = typer.Typer()


@commands.command()
def site(
    data: Annotated[
        str,
        typer.Option(
            envvar="FEDFORGET_SITE_DATA",
            help="A safetensors file of `inputs` and `labels`; or module:function, "
            "which returns a Dataset or (Dataset, ids).",
        ),
    ],
) -> None:
    """Run a site's agent, with that site's token. Its records never leave this machine."""
    from fedforget.agent import SiteAgent

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    agent = SiteAgent(*(_from_file(Path(data)) if ":" not in data else _from_code(data)))
    print(f'Serving client "{agent.client}" of model "{agent.model}"', flush=True)
    agent.run()


def _from_file(path: Path) -> tuple[Any, Any]:
    from fedforget.client.tensors import read_records
    from fedforget.ml.models.records import Records

    inputs, labels, ids = read_records(path)
    return Records.of(inputs, labels), ids


def _from_code(name: str) -> tuple[Any, Any]:
    sys.path.insert(0, "")
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FedforgetError(f'"{name}" cannot be loaded: {error}') from error
    made = function()
    return (made[0], made[1]) if isinstance(made, tuple) else (made, None)
