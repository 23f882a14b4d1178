"""The server's side: any strategy, with its rounds recorded and its erasures taken up."""

from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedforget.client.model import Model
from fedforget.errors import FedforgetError
from fedforget.flower.layout import Layout
from fedforget.flower.messages import is_sitting_out
from fedforget.flower.privacy import layers_of
from fedforget.flower.recording import DEFAULT_SPOOL, Recording, Update


class Recorded(Strategy):
    """Training starts from the model's head. `initial_arrays` only say which keys the app uses.

    It takes a function that makes the strategy, and makes a new one after each erasure: FedAvgM and
    FedAdam keep a model and moments of their own, which would undo it.

    `weighted_by_key` is the metric that counts a reply's examples. By default it is the strategy's.
    """

    def __init__(
        self,
        make_strategy: Callable[[], Strategy],
        model: Model,
        *,
        spool: str | Path = DEFAULT_SPOOL,
        weighted_by_key: str | None = None,
    ) -> None:
        self._make_strategy, self._model, self._spool = make_strategy, model, spool
        self._inner = make_strategy()
        self._weighted_by_key = weighted_by_key or _weighting_key_of(self._inner)
        self._arrays = ArrayRecord()  # what the next round starts from

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        config = ConfigRecord() if train_config is None else train_config

        def retrain(number: int) -> None:
            messages = self._inner.configure_train(
                number, self._arrays, config, self._recording.grid
            )
            self.aggregate_train(number, grid.send_and_receive(messages, timeout=timeout))

        layout = Layout(self._model.info.spec, list(initial_arrays or ()))
        self._recording: Recording = Recording(
            grid, self._model, self._spool, layout, adopt=self._adopt, train=retrain
        )
        with closing(self._recording.recorder):
            self._recording.catch_up()
            result = super().start(
                grid, self._arrays, num_rounds, timeout, config, evaluate_config, evaluate_fn
            )
            self._recording.finish()
        result.arrays = self._arrays
        return result

    def _adopt(self, arrays: ArrayRecord) -> None:
        self._inner, self._arrays = self._make_strategy(), arrays

    def summary(self) -> None:
        self._inner.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._recording.catch_up()
        return self._inner.configure_train(server_round, self._arrays, config, self._recording.grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        allowed = list(filter(self._takes_part, replies))
        updates = dict(self._update_in(reply) for reply in allowed if not reply.has_error())
        arrays, metrics = self._inner.aggregate_train(server_round, allowed)
        if arrays is not None:
            self._recording.record(server_round, updates, arrays, layers_of(self._inner))
            self._arrays = arrays
        return self._arrays, metrics  # given None, Flower would evaluate weights that were replaced

    def _takes_part(self, reply: Message) -> bool:
        if reply.has_error():  # Flower's DP strategies give up a round with any error in it
            return not is_sitting_out(reply.error)
        # It may have just been excluded.
        return self._recording.roster.is_allowed(reply.metadata.src_node_id)

    def _update_in(self, reply: Message) -> tuple[str, Update]:
        node, key = reply.metadata.src_node_id, self._weighted_by_key
        arrays = list(reply.content.array_records.values())
        counts = [record[key] for record in reply.content.metric_records.values() if key in record]
        if len(arrays) != 1 or len(counts) != 1:
            raise FedforgetError(
                f'The reply of client "{self._recording.roster.name_of(node)}" must hold one '
                f'ArrayRecord, and one MetricRecord with "{key}". For another metric, give '
                "`weighted_by_key`."
            )
        return self._recording.update_of(node, arrays[0], cast(float, counts[0]))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner.configure_evaluate(server_round, arrays, config, self._recording.grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._inner.aggregate_evaluate(server_round, list(filter(self._takes_part, replies)))


def _weighting_key_of(strategy: Strategy) -> str:
    keys = (getattr(layer, "weighted_by_key", None) for layer in layers_of(strategy))
    return next(filter(None, keys), "num-examples")
