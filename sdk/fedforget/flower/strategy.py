"""The server's side: any strategy, with its rounds recorded and its erasures taken up."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedforget.client.model import Model
from fedforget.errors import FedforgetError
from fedforget.flower.roster import Roster
from fedforget.recorder import POLL, Recorder


class Recorded(Strategy):
    """Training starts from the model's head, whatever `initial_arrays` are given.

    It takes a function that makes the strategy, and makes a new one after each erasure: FedAvgM and
    FedAdam keep a model and moments of their own, which would undo it.
    """

    def __init__(
        self,
        make_strategy: Callable[[], Strategy],
        model: Model,
        *,
        spool: str | Path = "~/.fedforget/spool",
        weighted_by_key: str = "num-examples",
    ) -> None:
        self._make_strategy, self._weighted_by_key = make_strategy, weighted_by_key
        self._model, self._spool = model, Path(spool).expanduser()
        self._inner = make_strategy()
        self._adopted: ArrayRecord | None = None

    def start(self, grid: Grid, *arguments: Any, **options: Any) -> Result:
        self._recorder = Recorder(self._model, self._spool)
        self._roster = Roster(grid, lambda: self._recorder.status.excluded_clients)
        self._run = f"flower-{grid.run.run_id}"  # round numbers start again with each run
        try:
            result = super().start(grid, *arguments, **options)
            self._recorder.flush()
            if weights := self._recorder.weights_to_adopt():  # an erasure during the last round
                result.arrays = ArrayRecord(weights)
        finally:
            self._recorder.close()
        return result

    def summary(self) -> None:
        self._inner.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._let_erasures_finish()
        self._adopted = None
        if weights := self._recorder.weights_to_adopt():
            self._inner = self._make_strategy()
            arrays = self._adopted = ArrayRecord(weights)
        return self._inner.configure_train(server_round, arrays, config, cast(Grid, self._roster))

    def _let_erasures_finish(self) -> None:
        while True:
            if self._recorder.status.has_open_job:
                self._roster.serve_open_jobs()
                self._recorder.refresh()
            if not self._recorder.status.training_held:
                return
            time.sleep(POLL)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        # A client may have been excluded while it trained.
        allowed = [
            r for r in replies if r.has_error() or self._roster.is_allowed(r.metadata.src_node_id)
        ]
        updates = dict(self._update_in(reply) for reply in allowed if not reply.has_error())
        if len(updates) != sum(not reply.has_error() for reply in allowed):
            raise FedforgetError("Two nodes have the same fedforget-client. Give each its own.")
        arrays, metrics = self._inner.aggregate_train(server_round, allowed)
        if arrays is None:
            return self._adopted, metrics  # or Flower would go back to the weights before it
        self._recorder.record(self._run, server_round, updates, arrays)
        return arrays, metrics

    def _update_in(self, reply: Message) -> tuple[str, tuple[Any, float]]:
        [arrays], [metrics] = (
            reply.content.array_records.values(),
            reply.content.metric_records.values(),
        )
        name = self._roster.names[reply.metadata.src_node_id]
        # Copied, since a strategy may change a reply as it aggregates.
        return name, (dict(arrays), cast(float, metrics[self._weighted_by_key]))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner.configure_evaluate(
            server_round, arrays, config, cast(Grid, self._roster)
        )

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._inner.aggregate_evaluate(server_round, replies)
