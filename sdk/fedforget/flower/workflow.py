"""The server's side for Flower's legacy strategies and workflows, which SecAgg+ needs."""

import copy
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.common import FitRes, Parameters, Scalar, parameters_to_ndarrays
from flwr.compat.common.recorddict_compat import (
    arrayrecord_to_parameters,
    parameters_to_arrayrecord,
)
from flwr.server import ClientManager, History, LegacyContext
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvgM, Strategy
from flwr.server.workflow import DefaultWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid

from fedforget.client.model import Model
from fedforget.errors import FedforgetError
from fedforget.flower.layout import Layout
from fedforget.flower.messages import is_sitting_out
from fedforget.flower.privacy import layers_of
from fedforget.flower.recording import DEFAULT_SPOOL, Recording

Workflow = Callable[[Grid, Context], None]
Results = list[tuple[ClientProxy, FitRes]]
Failures = list[tuple[ClientProxy, FitRes] | BaseException]


class RecordedWorkflow:
    """Takes the place of `DefaultWorkflow`, and of the context's strategy.

    `make_strategy` is called with the parameters to start from: the model's head, and new ones
    after each erasure. `initial_parameters` only say how many arrays the app exchanges.
    """

    def __init__(
        self,
        make_strategy: Callable[[Parameters], Strategy],
        model: Model,
        *,
        fit_workflow: Workflow | None = None,
        evaluate_workflow: Workflow | None = None,
        initial_parameters: Parameters | None = None,
        spool: str | Path = DEFAULT_SPOOL,
    ) -> None:
        self._make_strategy, self._model, self._spool = make_strategy, model, spool
        self._stages = DefaultWorkflow(fit_workflow, evaluate_workflow)
        spec = model.info.spec
        count = len(initial_parameters.tensors if initial_parameters else spec.manifest)
        self._layout = Layout(spec, [str(index) for index in range(count)])

    def __call__(self, grid: Grid, context: Context) -> None:
        if not isinstance(context, LegacyContext):
            raise TypeError(f"This takes a LegacyContext, not a {type(context).__name__}.")
        self._context = context
        self._recording = Recording(
            grid, self._model, self._spool, self._layout, adopt=self._adopt, train=self._retrain
        )
        self._strategy = _RecordedStrategy(self._recording, context, self._stages.fit_workflow)
        context.strategy = cast(Strategy, self._strategy)
        with closing(self._recording.recorder):
            DefaultWorkflow(self._fit, self._evaluate)(self._recording.grid, context)

    def _adopt(self, arrays: ArrayRecord) -> None:
        parameters = arrayrecord_to_parameters(arrays, keep_input=True)
        strategy = self._make_strategy(copy.deepcopy(parameters))
        own = strategy.initialize_parameters(self._context.client_manager)
        if own is not None and own.tensors != parameters.tensors:
            raise FedforgetError(
                "The strategy has initial parameters of its own, which could undo an erasure. "
                "Make it with those that `make_strategy` is given."
            )
        for layer in layers_of(strategy):
            if isinstance(layer, FedAvgM):  # it makes its momentum only in a round numbered 1
                layer.momentum_vector = list(map(np.zeros_like, parameters_to_ndarrays(parameters)))
        self._strategy.inner = strategy
        self._context.state.array_records[MAIN_PARAMS_RECORD] = arrays

    def _retrain(self, number: int) -> None:
        """Under the run's own round number, and outside Flower's history."""
        aside, records = copy.copy(self._context), self._context.state.config_records
        aside.history, usual = History(), records.get(MAIN_CONFIGS_RECORD, ConfigRecord())
        records[MAIN_CONFIGS_RECORD] = ConfigRecord({**usual, Key.CURRENT_ROUND: number})
        self._stages.fit_workflow(self._recording.grid, aside)
        records[MAIN_CONFIGS_RECORD] = usual

    def _fit(self, grid: Grid, context: Context) -> None:
        self._recording.catch_up()
        self._stages.fit_workflow(grid, context)

    def _evaluate(self, grid: Grid, context: Context) -> None:
        self._stages.evaluate_workflow(grid, context)
        number = context.state.config_records[MAIN_CONFIGS_RECORD][Key.CURRENT_ROUND]
        if number == self._context.config.num_rounds:  # Flower then stops watching for nodes
            self._recording.finish()


class _RecordedStrategy:
    """Stands in for whichever strategy is current."""

    inner: Strategy

    def __init__(self, recording: Recording, context: Context, fit_workflow: Workflow) -> None:
        self._recording, self._context, self._fit_workflow = recording, context, fit_workflow

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        self._recording.catch_up()
        arrays = self._context.state.array_records[MAIN_PARAMS_RECORD]
        return arrayrecord_to_parameters(arrays, keep_input=True)

    def aggregate_fit(
        self, server_round: int, results: Results, failures: Failures
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        # A client that has just been excluded stays named: its update may already be in a secure
        # sum. The service then refuses the round.
        updates = dict(
            self._recording.update_of(proxy.node_id, _arrays_in(fit.parameters), fit.num_examples)
            for proxy, fit in results
        )
        failures = [
            each
            for each in failures
            if not (isinstance(each, BaseException) and any(map(is_sitting_out, each.args)))
        ]
        parameters, metrics = self.inner.aggregate_fit(server_round, results, failures)
        if parameters:
            parts = [self._fit_workflow, *layers_of(self.inner)]
            self._recording.record(server_round, updates, _arrays_in(parameters), parts)
        return parameters, metrics


def _arrays_in(parameters: Parameters) -> ArrayRecord:
    return parameters_to_arrayrecord(parameters, keep_input=True)
