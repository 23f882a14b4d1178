"""Finding the weights in a folder that Hugging Face's `save_pretrained` wrote."""

import re
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from fedforget.errors import FedforgetError
from fedforget.protocol.spec import listed

INDEX = ".index.json"
SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.\w+$")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")


class Index(BaseModel):
    weight_map: dict[str, str] = Field(min_length=1)


def weights_file(folder: Path) -> Path:
    """The one file of weights, or the index of the shards."""
    found = _usual_files(folder)
    if not found:  # PEFT puts an adapter that is not called "default" in a folder of its name
        found = [path for name in ADAPTER_FILES for path in sorted(folder.glob(f"*/{name}"))]
    if not found:
        raise FedforgetError(
            f"{folder} has no {MODEL_FILES[0]}, {ADAPTER_FILES[0]} or *{INDEX}. "
            "Name the file of weights."
        )
    if len(found) > 1:  # one may be left from an earlier save
        names = listed([path.relative_to(folder) for path in found])
        raise FedforgetError(f"{folder} has weights in each of {names}. Name one of these files.")
    return found[0]


def _usual_files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.iterdir())
        if path.name in (*ADAPTER_FILES, *MODEL_FILES)
        or (path.name.endswith(INDEX) and not path.name.startswith("."))
    ]


def shards(index: Path) -> dict[Path, list[str]]:
    """Each shard, and the keys that the index says it holds."""
    try:
        weight_map = Index.model_validate_json(index.read_bytes()).weight_map
    except (OSError, ValidationError) as error:
        raise FedforgetError(f'{index} is not an index of shards, with a "weight_map".') from error
    found: dict[Path, list[str]] = {}
    for key, name in weight_map.items():
        if Path(name).name != name:
            raise FedforgetError(f'{index} lists "{name}", which is outside its folder.')
        found.setdefault(index.parent / name, []).append(key)
    if missing := [path.name for path in found if not path.is_file()]:
        raise FedforgetError(f"{index} lists shards that are not beside it: {listed(missing)}.")
    return found
