"""The client's side: a stable name and, if it is given its data, a remote site."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from torch.utils.data import Dataset, Subset

from fedforget.agent import SiteAgent
from fedforget.client.tensors import record_ids
from fedforget.client.transport import Transport
from fedforget.errors import FedforgetError, UnreachableError
from fedforget.flower import enrolment, simulation
from fedforget.flower.messages import IDENTIFY, RECORD, SERVE, SITTING_OUT

Load = Callable[[Context], tuple[Dataset[Any], Sequence[str | int]]]


class NothingRetainedError(FedforgetError):
    """Ends the node's handler early: a shuffling DataLoader refuses an empty data set."""


@dataclass(frozen=True)
class Pairs(Dataset[Any]):
    """(input, label) pairs from records that are dictionaries, as Flower Datasets gives them."""

    records: Any
    columns: tuple[str, str]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        record = self.records[row]
        return record[self.columns[0]], record[self.columns[1]]


@dataclass(frozen=True)
class Node:
    load: Load | None
    architectures: Sequence[str]
    columns: tuple[str, str] | None = None

    def agent(self, context: Context, dataset: Dataset[Any], ids: Sequence[str | int]) -> SiteAgent:
        url, token = enrolment.url_and_token(context)
        pairs = Pairs(dataset, self.columns) if self.columns else dataset
        agent = SiteAgent(pairs, ids, url=url, token=token, architectures=self.architectures)
        name = enrolment.configured_name(context) or enrolment.simulated_name(context)
        if name and name != agent.client:
            raise FedforgetError(
                f'This node is client "{name}", but its token is that of "{agent.client}". '
                "It would be told to forget another client's records."
            )
        return agent

    def retained(self, context: Context) -> Subset[Any]:
        """The data set, less all that has to be forgotten. Train on this.

        It is never empty: with nothing left, the handler ends here and the node sits the round out.
        While the service is down, it is the records that were allowed when it last answered.
        """
        if self.load is None:
            raise FedforgetError("Give `join` a function that loads this node's data.")
        dataset, ids = self.load(context)
        names = record_ids(ids)
        try:
            rows = self.agent(context, dataset, ids).retained_indices()
            context.state[RECORD] = ConfigRecord({"allowed": [names[row] for row in rows]})
        except UnreachableError:
            if RECORD not in context.state:
                raise
            allowed = set(cast("list[str]", context.state[RECORD]["allowed"]))
            rows = [row for row, name in enumerate(names) if name in allowed]
        if not rows:
            raise NothingRetainedError(SITTING_OUT)
        return Subset(dataset, rows)

    def _identify(self, context: Context, *, is_simulated: bool) -> ConfigRecord:
        # A deployed node must not fall back on its partition: a forgotten client that was started
        # without its name would come back under another.
        fallback = enrolment.simulated_name(context) if is_simulated else ""
        name = enrolment.configured_name(context) or fallback
        return ConfigRecord({"client": name, "is_site": self.load is not None})

    def _serve(self, context: Context, *, is_simulated: bool) -> ConfigRecord:
        if self.load and is_simulated:
            contexts = simulation.every_partition(context)
            agents = [self.agent(each, *self.load(each)) for each in contexts]
            with contextlib.closing(Transport(*enrolment.url_and_token(context))) as service:
                simulation.serve_in_turn(
                    agents, lambda: service.call("GET", "/site")["has_open_job"]
                )
        elif self.load:
            self.agent(context, *self.load(context)).serve_open_jobs()
        return ConfigRecord()


def join(
    app: ClientApp,
    load: Load | None = None,
    *,
    architectures: Sequence[str] = (),
    columns: tuple[str, str] | None = None,
) -> Node:
    """Call this before the app's handlers are defined.

    `load` gives the node's data set and its record ids. If its records are dictionaries, `columns`
    are the keys of the input and the label.

    Node ids change between runs, so the node's name is `fedforget-client` in its --node-config.
    In a simulation it is its `partition-id`.
    """
    node = Node(load, architectures, columns)
    queries = {IDENTIFY: node._identify, SERVE: node._serve}

    def answer(message: Message, context: Context) -> Message:
        asked = message.content.config_records.get(RECORD, ConfigRecord())
        is_simulated = bool(asked.get("is_simulated"))
        record = queries[message.metadata.message_type](context, is_simulated=is_simulated)
        return Message(RecordDict({RECORD: record}), reply_to=message)

    # Flower wraps each handler in the app's mods as it is registered, and has no public way to
    # leave them out. Its own DP mods refuse any message that holds no weights.
    mods, app._mods = app._mods, []
    for query in queries:
        app.query(query.removeprefix("query."))(answer)
    app._mods = [_sit_out_if_nothing_is_retained, *mods]
    return node


def _sit_out_if_nothing_is_retained(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """A reply, unlike an exception, leaves no traceback and keeps the node's state."""
    try:
        return call_next(message, context)
    except NothingRetainedError:
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, SITTING_OUT), reply_to=message)
