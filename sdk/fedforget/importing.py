"""Recording past rounds from a folder: a folder a round, a checkpoint a client."""

import json
import re
from collections import Counter
from pathlib import Path

from pydantic import NonNegativeFloat, TypeAdapter, ValidationError

from fedforget.checkpoints import folders
from fedforget.checkpoints.reading import SUFFIXES
from fedforget.client.model import Model
from fedforget.errors import FedforgetError
from fedforget.protocol.spec import listed
from fedforget.text_files import read_text

RESULT_NAMES = {"global", "global_model", "result"}
EXAMPLES_FILE = "examples.json"
EXAMPLES = TypeAdapter(dict[str, NonNegativeFloat], config={"allow_inf_nan": False})


def import_rounds(
    model: Model,
    folder: Path,
    *,
    deltas: bool = False,
    equal_weights: bool = False,
    run: str | None = None,
) -> int:
    """The number of rounds added. The folder is checked first, and recorded rounds are skipped."""
    run = run or model.run
    recorded = {past.number: past.clients for past in model.rounds() if past.run == run}
    pending = []
    for number, files in _numbered_folders(folder).items():
        weights = _weights_files(files)
        results = [weights.pop(name) for name in list(weights) if name.lower() in RESULT_NAMES]
        if len(results) > 1 or not (results or weights):
            raise FedforgetError(f"{files} must hold clients' checkpoints, and at most one global.")
        examples = dict.fromkeys(weights, 1.0) if equal_weights else _examples(files, list(weights))
        if number not in recorded:
            updates = {name: (path, examples[name]) for name, path in weights.items()}
            pending.append((number, updates, results[0] if results else None))
        elif pending or recorded[number] != sorted(name for name in weights if examples[name]):
            raise FedforgetError(
                f'{files} does not fit round {number} of run "{run}", which is already recorded. '
                "Import it under another --run."
            )
    for number, updates, result in pending:
        model.record_round(number, updates, result, run=run, deltas=deltas)
    return len(pending)


def _numbered_folders(folder: Path) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for path in folder.iterdir():
        numbers = re.findall(r"\d+", path.name)
        if not path.is_dir() or not numbers or path.name.startswith("."):
            continue
        if len(numbers) > 1 or int(numbers[0]) in found:
            raise FedforgetError(f"Which round is {path}? Give each folder one number of its own.")
        found[int(numbers[0])] = path
    if not found:
        raise FedforgetError(f"{folder} has no folders such as round-1, round-2.")
    if gaps := sorted(set(range(min(found), max(found))) - found.keys()):
        raise FedforgetError(f"{folder} lacks round {listed(gaps)}, which the next one built on.")
    return dict(sorted(found.items()))


def _weights_files(folder: Path) -> dict[str, Path]:
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    shards = {
        shard
        for path in paths
        if path.name.endswith(folders.INDEX)
        for shard in folders.shards(path)
    }
    files: dict[str, Path] = {}
    for path in paths:
        name = None if path in shards else _client_of(path)
        if name and files.setdefault(name, path) != path:
            raise FedforgetError(f'{folder} has two files for "{name}". Keep one.')
    return files


def _client_of(path: Path) -> str | None:
    """Whose weights a file, an index of shards or a folder holds, if it holds any."""
    if path.is_dir():
        if not any(file.suffix.lower() in SUFFIXES for file in path.rglob("*")):
            return None
        folders.weights_file(path)  # an unclear folder is refused before any round is stored
        return path.name
    file = Path(path.name.removesuffix(folders.INDEX))
    if file.suffix.lower() in SUFFIXES:
        return file.stem.removesuffix(".pth")
    return file.name if path.name.endswith(folders.INDEX) else None


def _examples(folder: Path, clients: list[str]) -> dict[str, float]:
    """The round's own file, or else the one beside all the rounds."""
    nearby = [*sorted(folder.iterdir()), *sorted(folder.parent.iterdir())]
    path = next((path for path in nearby if path.name.lower() == EXAMPLES_FILE), None)
    examples = _read_examples(path) if path else {}
    if missing := [name for name in clients if name not in examples]:
        raise FedforgetError(
            f"{path or folder.parent / EXAMPLES_FILE} does not say how many examples "
            f"{listed(missing)} trained on. Add that, or pass --equal-weights."
        )
    return examples


def _read_examples(path: Path) -> dict[str, float]:
    text = read_text(path)
    try:
        examples = EXAMPLES.validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        where = "".join(f", {name}" for name in fault["loc"])
        raise FedforgetError(
            f"{path}{where}: {fault['msg'] if text.strip() else 'The file is empty'}. Write plain "
            'JSON such as {"oslo": 5120}, with no comments, code fence or trailing comma.'
        ) from error
    names = Counter(name for name, _ in json.loads(text, object_pairs_hook=list))
    if repeated := [name for name, count in names.items() if count > 1]:
        raise FedforgetError(f"{path} lists {listed(repeated)} more than once. Keep one.")
    return examples
