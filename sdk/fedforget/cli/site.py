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
    agent = SiteAgent(*(_from_code(data) if _names_a_function(data) else _from_file(Path(data))))
    print(f'Serving client "{agent.client}" of model "{agent.model}"', flush=True)
    agent.run()


def _names_a_function(data: str) -> bool:
    """A path may hold a colon too: `C:\\data\\x.safetensors`, or `C:x.safetensors`."""
    module, colon, function = data.partition(":")
    parts = f"{module}.{function}".split(".")
    is_a_file = data.lower().endswith(".safetensors") or Path(data).is_file()
    return bool(colon) and all(map(str.isidentifier, parts)) and not is_a_file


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
