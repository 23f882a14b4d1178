"""Rounds on disk, in order, until the service has them."""

import json
import logging
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from fedforget.client.model import Model
from fedforget.errors import ServiceError
from fedforget.ml.models.weights import Weights

logger = logging.getLogger(__name__)

OVERTAKEN = {"stale-base", "forgotten-client"}


class Spool:
    """A round that follows another names its base only once that one is committed.

    So a round that an erasure overtook is refused, with all that was built on it, and none can move
    the head.
    """

    def __init__(self, model: Model, folder: Path) -> None:
        self._model, self.folder = model, folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._position = max((int(path.suffix[1:]) for path in self._rounds()), default=0)
        self._last_result = folder / "last-result"

    def __len__(self) -> int:
        return len(self._rounds())

    def _rounds(self) -> list[Path]:
        return sorted(self.folder.glob("round.*"))

    def add(
        self,
        run: str,
        number: int,
        base: str | None,
        examples: Mapping[str, float],
        updates: Iterable[Weights],
        result: Weights,
        options: Mapping[str, Any],
    ) -> None:
        """`updates` are in the order of `examples`, or none. No `base` means the round before."""
        writing = self.folder / "writing"
        shutil.rmtree(writing, ignore_errors=True)
        writing.mkdir()
        # Under secure aggregation every reply is the same sum, and says nothing of its sender.
        is_masked, first = len(examples) > 1, None
        for index, weights in enumerate(updates):
            first = first or weights
            is_masked = is_masked and (weights is first or _are_equal(weights, first))
            save_file(weights, writing / f"{index}.safetensors")
        save_file(result, writing / "result.safetensors")
        entry = {
            "run": run,
            "number": number,
            "base": base,
            "examples": dict(examples),
            "has_updates": first is not None and not is_masked,
            "options": dict(options),
        }
        if first and is_masked and not options.get("privacy_sign"):
            entry["options"] = {**options, "privacy_sign": "identical-updates"}
        (writing / "round.json").write_text(json.dumps(entry))
        self._position += 1
        writing.rename(self.folder / f"round.{self._position:09}")

    def latest_built_on(self, checkpoint_id: str) -> Weights | None:
        """The last round's result, if the first one started from that checkpoint."""
        rounds = self._rounds()
        if rounds and _entry_of(rounds[0])["base"] == checkpoint_id:
            return load_file(rounds[-1] / "result.safetensors")
        return None

    def send_oldest(self, *, is_private: bool) -> bool:
        """False if it can no longer be recorded, and was dropped."""
        folder = self._rounds()[0]
        entry = _entry_of(folder)
        base = entry["base"] or self._last_result.read_text()
        result_id = self._send(folder, entry, base, is_private=is_private) if base else ""
        if not result_id:
            logger.warning("Round %d is dropped. Adopt the head.", entry["number"])
        self._last_result.write_text(result_id)
        self._remove(folder)
        return bool(result_id)

    def drop_all(self) -> None:
        """A later round that names no base is dropped too."""
        self._last_result.write_text("")
        for folder in self._rounds():
            logger.warning(
                "Round %d is dropped: retraining replaces it.", _entry_of(folder)["number"]
            )
            self._remove(folder)

    def _remove(self, folder: Path) -> None:
        """It is renamed first, so that a crash leaves no part of a round."""
        sent = self.folder / "sent"
        shutil.rmtree(sent, ignore_errors=True)
        shutil.rmtree(folder.rename(sent))

    def _send(self, folder: Path, entry: dict[str, Any], base: str, *, is_private: bool) -> str:
        updates = {
            name: (folder / f"{index}.safetensors", examples)
            for index, (name, examples) in enumerate(entry["examples"].items())
        }
        try:
            return self._model.record_round(
                entry["number"],
                updates if entry.get("has_updates", True) and not is_private else None,
                folder / "result.safetensors",
                clients=entry["examples"],
                base=base,
                run=entry["run"],
                **entry.get("options", {}),
            ).result_id
        except ServiceError as error:
            if error.code not in OVERTAKEN:
                raise
            logger.warning("Round %d is not recorded: %s", entry["number"], error)
            return ""


def _entry_of(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "round.json").read_text()))


def _are_equal(one: Weights, other: Weights) -> bool:
    return one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)
