"""The server's side: any strategy, with its rounds recorded and its erasures taken up."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedforget.client.model import Model
from fedforget.errors import FedforgetError
from fedforget.flower.messages import SITTING_OUT
from fedforget.flower.roster import Roster
from fedforget.ml.models.weights import Weights
from fedforget.recorder import POLL, Recorder


class Recorded(Strategy):
    """Training starts from the model's head, whatever `initial_arrays` are given.

    It takes a function that makes the strategy, and makes a new one after each erasure: FedAvgM and
    FedAdam keep a model and moments of their own, which would undo it.

    `weighted_by_key` is the metric that counts a reply's examples. By default it is the strategy's.
    """

    def __init__(
        self,
        make_strategy: Callable[[], Strategy],
        model: Model,
        *,
        spool: str | Path = "~/.fedforget/spool",
        weighted_by_key: str | None = None,
    ) -> None:
        self._make_strategy = make_strategy
        self._model, self._spool = model, Path(spool).expanduser()
        self._inner = make_strategy()
        self._weighted_by_key = weighted_by_key or _weighting_key_of(self._inner)
        self._adopted: ArrayRecord | None = None

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord | None = None, *arguments: Any, **options: Any
    ) -> Result:
        self._recorder = Recorder(self._model, self._spool)
        self._roster = Roster(grid, lambda: self._recorder.status.excluded_clients)
        self._run = f"flower-{grid.run.run_id}"  # round numbers start again with each run
        try:
            head = cast(ArrayRecord, self._arrays_to_adopt())  # a new recorder always gives it
            result = super().start(grid, head, *arguments, **options)
            self._recorder.flush()
            if weights := self._recorder.weights_to_adopt():  # an erasure during the last round
                result.arrays = _as_arrays(weights)
        finally:
            self._recorder.close()
        return result

    def summary(self) -> None:
        self._inner.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._adopted = self._arrays_to_adopt()
        return self._inner.configure_train(
            server_round, self._adopted or arrays, config, cast(Grid, self._roster)
        )

    def _arrays_to_adopt(self) -> ArrayRecord | None:
        self._let_erasures_finish()
        if weights := self._recorder.weights_to_adopt():
            self._inner = self._make_strategy()
            return _as_arrays(weights)
        return None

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
        allowed = list(filter(self._takes_part, replies))
        updates = dict(self._update_in(reply) for reply in allowed if not reply.has_error())
        arrays, metrics = self._inner.aggregate_train(server_round, allowed)
        if arrays is None:
            return self._adopted, metrics  # or Flower would go back to the weights before it
        self._recorder.record(self._run, server_round, updates, arrays)
        return arrays, metrics

    def _takes_part(self, reply: Message) -> bool:
        if reply.has_error():  # Flower's DP strategies give up a round with any error in it
            return SITTING_OUT not in (reply.error.reason or "")
        return self._roster.is_allowed(reply.metadata.src_node_id)  # it may have just been excluded

    def _update_in(self, reply: Message) -> tuple[str, tuple[Any, float]]:
        name, key = self._roster.names[reply.metadata.src_node_id], self._weighted_by_key
        arrays = list(reply.content.array_records.values())
        counts = [record[key] for record in reply.content.metric_records.values() if key in record]
        if len(arrays) != 1 or len(counts) != 1:
            raise FedforgetError(
                f'The reply of client "{name}" must hold one ArrayRecord, and one MetricRecord '
                f'with "{key}". For another metric, give `weighted_by_key`.'
            )
        # Copied, since a strategy may change a reply as it aggregates.
        return name, (dict(arrays[0]), cast(float, counts[0]))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner.configure_evaluate(
            server_round, arrays, config, cast(Grid, self._roster)
        )

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._inner.aggregate_evaluate(server_round, list(filter(self._takes_part, replies)))


def _weighting_key_of(strategy: Any) -> str:
    """Flower's DP strategies keep the one that they wrap as `strategy`."""
    while not hasattr(strategy, "weighted_by_key") and hasattr(strategy, "strategy"):
        strategy = strategy.strategy
    return str(getattr(strategy, "weighted_by_key", "num-examples"))


def _as_arrays(weights: Weights) -> ArrayRecord:
    """Flower's arrays are NumPy's, which has no bfloat16. Float32 holds each value exactly."""
    return ArrayRecord(
        {name: w.float() if w.dtype == torch.bfloat16 else w for name, w in weights.items()}
    )
