"""The client's side: a stable name and, if it is given its data, a remote site."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import Dataset, Subset

from fedforget.agent import SiteAgent
from fedforget.client.tensors import record_ids
from fedforget.errors import FedforgetError, UnreachableError

RECORD = "fedforget"
IDENTIFY, SERVE = "fedforget_identify", "fedforget_serve"

Load = Callable[[Context], tuple[Dataset[Any], Sequence[str | int]]]


@dataclass(frozen=True)
class Node:
    load: Load | None
    architectures: Sequence[str]

    def agent(self, context: Context, dataset: Dataset[Any], ids: Sequence[str | int]) -> SiteAgent:
        url, token = (str(context.node_config.get(f"fedforget-{k}", "")) for k in ("url", "token"))
        return SiteAgent(dataset, ids, url=url, token=token, architectures=self.architectures)

    def retained(self, context: Context) -> Subset[Any]:
        """The data set, less all that has to be forgotten. Train on this.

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
        return Subset(dataset, rows)


def join(app: ClientApp, load: Load | None = None, *, architectures: Sequence[str] = ()) -> Node:
    """`load` gives the node's data set and its record ids.

    The node's name is `fedforget-client` in its --node-config, since node ids change between runs.
    """
    node = Node(load, architectures)

    def answer(message: Message, **values: Any) -> Message:
        return Message(RecordDict({RECORD: ConfigRecord(values)}), reply_to=message)

    def identify(message: Message, context: Context) -> Message:
        name = str(context.node_config.get("fedforget-client", ""))
        return answer(message, client=name, is_site=load is not None)

    def serve(message: Message, context: Context) -> Message:
        if load:
            node.agent(context, *load(context)).serve_open_jobs()
        return answer(message)

    app.query(IDENTIFY)(identify)
    app.query(SERVE)(serve)
    return node
