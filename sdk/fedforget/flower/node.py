"""The client's side: a stable name and, if it is given its data, a remote site.

torch is imported only where records are read, since a node starts a process for every message.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, cast

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.client.mod import make_ffn
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode
lazy from torch.utils.data import Dataset, Subset

from fedforget.client.transport import Transport
from fedforget.errors import FedforgetError, UnreachableError
from fedforget.flower import enrolment, privacy, simulation
from fedforget.flower.messages import IDENTIFY, RECORD, SERVE, SITTING_OUT
lazy from fedforget.agent import SiteAgent
lazy from fedforget.client.tensors import record_ids
lazy from fedforget.site_data import Collate

type MaybeCollate = Collate | None  # a dataclass would read it at once, and so import torch
type Names = Sequence[str | int]
type Load = Callable[[Context], tuple[Dataset[Any], Names] | tuple[Dataset[Any], Names, Names]]


class NothingRetainedError(FedforgetError):
    """Ends the node's handler early: a shuffling DataLoader refuses an empty data set."""


@dataclass(frozen=True)
class Pairs:
    """(input, label) pairs from records that are dictionaries, as Flower Datasets gives them."""

    records: Any
    columns: tuple[str, str]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, row: int) -> Any:
        return itemgetter(*self.columns)(self.records[row])


@dataclass(frozen=True)
class Node:
    load: Load | None
    architectures: Sequence[str]
    columns: tuple[str, str] | None = None
    collate: MaybeCollate = None
    allow: Collection[str] = ()
    log: str | Path | None = None

    def agent(
        self, context: Context, dataset: Dataset[Any], ids: Names, subjects: Names | None = None
    ) -> SiteAgent:

        url, token = enrolment.url_and_token(context)
        allow = enrolment.setting(context, "allow")
        records: Any = (
            Pairs(dataset, self.columns) if self.columns and not self.collate else dataset
        )
        agent = SiteAgent(
            records,
            ids,
            subjects=subjects,
            collate=self._batch_of if self.collate else None,
            allow=self.allow if allow is None else allow.replace(",", " ").split(),
            log=enrolment.setting(context, "log") or self.log,
            url=url,
            token=token,
            architectures=self.architectures,
        )
        name = enrolment.configured_name(context) or enrolment.simulated_name(context)
        if name and name != agent.client:
            raise FedforgetError(
                f'This node is client "{name}", but its token is that of "{agent.client}". '
                "It would be told to forget another client's records."
            )
        return agent

    def _batch_of(self, records: list[Any]) -> Any:
        assert self.collate
        batch = self.collate(records)
        return itemgetter(*self.columns)(batch) if self.columns else batch

    def retained(self, context: Context, *, canaries: bool = False) -> Dataset[Any]:
        """The data set, less all that has to be forgotten. Train on this.

        It is never empty: with nothing left, the handler ends here and the node sits the round out.
        While the service is down, it is the records that were allowed when it last answered.
        `canaries` adds those of `SiteAgent.with_canaries`, while the service is up.
        """

        if self.load is None:
            raise FedforgetError("Give `join` a function that loads this node's data.")
        loaded = self.load(context)
        names = record_ids(loaded[1])
        try:
            agent = self.agent(context, *loaded)
            rows = agent.retained_indices()
            context.state[RECORD] = ConfigRecord({"allowed": [names[row] for row in rows]})
            if canaries and rows:
                return agent.with_canaries(Subset(loaded[0], rows), self.columns)
        except UnreachableError:
            if RECORD not in context.state:
                raise
            allowed = set(cast("list[str]", context.state[RECORD]["allowed"]))
            rows = [row for row, name in enumerate(names) if name in allowed]
        if not rows:
            raise NothingRetainedError(SITTING_OUT)
        return Subset(loaded[0], rows)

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
    collate: Collate | None = None,
    allow: Collection[str] = (),
    log: str | Path | None = None,
) -> Node:
    """Call this before the app's handlers are defined. An app with a `client_fn` can join too.

    `load` gives the node's data set, its record ids and, optionally, each record's subject. If its
    records are dictionaries, `columns` are the keys of the input and the label. `collate`, `allow`
    and `log` are those of `SiteAgent`.

    Node ids change between runs, so the node's name is `fedforget-client` in its --node-config.
    In a simulation it is its `partition-id`.
    """
    node = Node(load, architectures, columns, collate, allow, log)
    queries = {IDENTIFY: node._identify, SERVE: node._serve}

    def answer(message: Message, context: Context) -> Message:
        asked = message.content.config_records.get(RECORD, ConfigRecord())
        is_simulated = bool(asked.get("is_simulated"))
        record = queries[message.metadata.message_type](context, is_simulated=is_simulated)
        record["privacy"] = [*map(str, privacy.signs_in(privacy.mods_of(app)))]
        return Message(RecordDict({RECORD: record}), reply_to=message)

    def answer_first(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        return (answer if message.metadata.message_type in queries else call_next)(message, context)

    # Flower wraps each handler in the app's mods as it is registered, and has no public way to
    # leave them out. Its own DP mods refuse any message that holds no weights.
    if app._call:  # an app with a client_fn has this one handler for every message
        app._call = make_ffn(app._call, [answer_first, _sit_out_if_nothing_is_retained])
        return node
    mods, app._mods = app._mods, []
    for query in queries:
        app.query(query.removeprefix("query."))(answer)
    app._mods = [_sit_out_if_nothing_is_retained, *mods]
    return node


def _sit_out_if_nothing_is_retained(
    message: Message, context: Context, call_next: ClientAppCallable
) -> Message:
    """A reply, unlike an exception, leaves no traceback and keeps the node's state."""
    try:
        return call_next(message, context)
    except NothingRetainedError:
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, SITTING_OUT), reply_to=message)
