"""Which client each of Flower's nodes is, and a grid without the forgotten ones."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedforget.errors import FedforgetError
from fedforget.flower.node import IDENTIFY, RECORD, SERVE

IDENTIFY_TIMEOUT = 120


class Roster:
    """Stands in for the grid, so that a strategy cannot sample an excluded client."""

    def __init__(self, grid: Grid, excluded: Callable[[], Collection[str]]) -> None:
        self._grid, self._excluded = grid, excluded
        self.names: dict[int, str] = {}
        self._sites: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def get_node_ids(self) -> list[int]:
        return [node for node in self._online() if self.is_allowed(node)]

    def get_nodes(self) -> list[Any]:
        allowed = set(self.get_node_ids())
        return [node for node in self._grid.get_nodes() if node.node_id in allowed]

    def is_allowed(self, node: int) -> bool:
        return node in self.names and self.names[node] not in self._excluded()

    def serve_open_jobs(self) -> None:
        """Have the nodes that are sites do their part, the leaving ones too."""
        self._ask(SERVE, self._sites.intersection(self._online()), timeout=None)

    def _online(self) -> list[int]:
        nodes = list(self._grid.get_node_ids())
        for reply in self._ask(IDENTIFY, set(nodes) - self.names.keys(), IDENTIFY_TIMEOUT):
            node = reply.metadata.src_node_id
            if reply.has_error() or not reply.content[RECORD]["client"]:
                raise FedforgetError(
                    f"Node {node} did not say which client it is. Call fedforget.flower.join(app), "
                    "and start it with --node-config \"fedforget-client='NAME'\"."
                )
            self.names[node] = str(reply.content[RECORD]["client"])
            if reply.content[RECORD]["is_site"]:
                self._sites.add(node)
        return nodes

    def _ask(self, action: str, nodes: Iterable[int], timeout: float | None) -> list[Message]:
        messages = [Message(RecordDict(), node, f"query.{action}") for node in nodes]
        return list(self._grid.send_and_receive(messages, timeout=timeout)) if messages else []
