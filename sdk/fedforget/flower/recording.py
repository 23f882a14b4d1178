"""What one Flower run does with the service, whichever of Flower's APIs it is written in."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from fedforget.client.model import Model
from fedforget.flower import privacy
from fedforget.flower.layout import Layout
from fedforget.flower.roster import Roster
from fedforget.recorder import POLL, Recorder

logger = logging.getLogger("flwr.fedforget")

DEFAULT_SPOOL = "~/.fedforget/spool"

Update = tuple[dict[str, Any], float]


class Recording:
    """`adopt` starts a new strategy on some weights. `train` has it train and record one round."""

    def __init__(
        self,
        grid: Grid,
        model: Model,
        spool: str | Path,
        layout: Layout,
        *,
        adopt: Callable[[ArrayRecord], None],
        train: Callable[[int], None],
    ) -> None:
        self._layout, self._adopt, self._train = layout, adopt, train
        self._run = f"flower-{grid.run.run_id}"  # round numbers start again with each run
        self._has_warned = False
        self.roster = Roster(grid, lambda: self.recorder.status.excluded_clients)
        self.recorder: Recorder = Recorder(
            model, Path(spool).expanduser(), serve_job=self.roster.serve_open_jobs
        )

    @property
    def grid(self) -> Grid:
        """It lists only the nodes that may train."""
        return cast(Grid, self.roster)

    def catch_up(self) -> None:
        """Before an ordinary round: serve any job, carry out any run, and wait out any hold."""
        while True:
            if self.recorder.status.has_open_job:
                self.roster.serve_open_jobs()
                self.recorder.refresh()
            is_held = (
                self.recorder.status.training_held
            )  # read first, or a promotion could be missed
            self._retrain_and_adopt()
            if not is_held:
                return
            time.sleep(POLL)

    def finish(self) -> None:
        """After the last round. A run that is due is carried out, and its result is adopted."""
        self.recorder.flush()
        self._retrain_and_adopt()

    def _retrain_and_adopt(self) -> None:
        for number in self.recorder.retraining_rounds(
            lambda weights: self._adopt(self._layout.adopt(weights))
        ):
            logger.info(
                "[RETRAINING ROUND %d] for request %s", number, self.recorder.status.open_run
            )
            self._train(number)

    def update_of(self, node: int, arrays: ArrayRecord, examples: float) -> tuple[str, Update]:
        return self.roster.name_of(node), (self._layout.named(arrays), examples)

    def record(
        self, number: int, updates: Mapping[str, Update], result: ArrayRecord, parts: Iterable[Any]
    ) -> None:
        """`parts` are the strategies and workflows that made the round."""
        seen = {*privacy.signs_in(parts), *self.roster.privacy_signs}
        sign = next((sign for sign in privacy.NAMES if sign in seen), None)
        if sign and self.recorder.status.privacy is None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Training uses %s, which is not declared. Until it is, the service is sent any "
                "update that this server sees. Run `fedforget declare %s --privacy %s`.",
                sign.replace("-", " "),
                self.recorder.model.name,
                sign,
            )
        named = self._layout.named(result)
        self.recorder.record(self._run, number, updates, named, privacy_sign=sign)
