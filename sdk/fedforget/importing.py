"""Recording past rounds from a folder: a folder a round, a file a client."""

import re
from pathlib import Path

from pydantic import NonNegativeFloat, TypeAdapter, ValidationError

from fedforget.checkpoints.reading import SUFFIXES
from fedforget.client.model import Model
from fedforget.errors import FedforgetError
from fedforget.protocol.spec import listed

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
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in SUFFIXES and not path.name.startswith("."):
            name = path.stem.removesuffix(".pth")
            if files.setdefault(name, path) != path:
                raise FedforgetError(f'{folder} has two files for "{name}". Keep one.')
    return files


def _examples(folder: Path, clients: list[str]) -> dict[str, float]:
    """The round's own file, or else the one beside all the rounds."""
    path = folder / EXAMPLES_FILE
    path = path if path.exists() else folder.parent / EXAMPLES_FILE
    try:
        examples = EXAMPLES.validate_json(path.read_text("utf-8-sig")) if path.exists() else {}
    except UnicodeError as error:
        raise FedforgetError(f"{path} is not UTF-8: {error}.") from error
    except ValidationError as error:
        fault = error.errors()[0]
        where = "".join(f", {name}" for name in fault["loc"])
        raise FedforgetError(f"{path}{where}: {fault['msg']}.") from error
    if missing := [name for name in clients if name not in examples]:
        raise FedforgetError(
            f"{path} does not say how many examples {listed(missing)} trained on. "
            "Add that, or pass --equal-weights."
        )
    return examples
