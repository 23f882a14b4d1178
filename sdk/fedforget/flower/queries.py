"""One kind of query to the nodes, with the answers collected as they come."""

from collections.abc import Iterable

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedforget.flower.messages import RECORD


def is_simulated(grid: Grid) -> bool:
    """Only Flower's simulation uses this class, which is not public."""
    return type(grid).__name__ == "InMemoryGrid"


class Queries:
    def __init__(self, grid: Grid, message_type: str) -> None:
        self._grid, self._message_type = grid, message_type
        # By message id: an error for a node that is gone names the SuperLink as its sender.
        self._node_asked: dict[str, int] = {}

    @property
    def pending(self) -> set[int]:
        return set(self._node_asked.values())

    def send(self, nodes: Iterable[int]) -> None:
        content = RecordDict({RECORD: ConfigRecord({"is_simulated": is_simulated(self._grid)})})
        if messages := [Message(content, node, self._message_type) for node in nodes]:
            # For a message that it could not store, a grid gives an empty id, or none.
            stored = set(self._grid.push_messages(messages))
            for sent in (message.metadata for message in messages):
                if sent.message_id in stored:
                    self._node_asked[sent.message_id] = sent.dst_node_id

    def collect(self) -> dict[int, Message]:
        """The replies that have come since the last call, by node."""
        replies = self._grid.pull_messages(list(self._node_asked)) if self._node_asked else ()
        return {self._node_asked.pop(r.metadata.reply_to_message_id): r for r in replies}
