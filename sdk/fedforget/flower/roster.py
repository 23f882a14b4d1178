"""Which client each of Flower's nodes is, and a grid without the forgotten ones."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from typing import Any, cast

from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedforget.flower.messages import IDENTIFY, RECORD, SERVE
from fedforget.flower.queries import Queries, is_simulated

logger = logging.getLogger("flwr.fedforget")  # under Flower's, so that `flwr log` shows it

# Seconds. A node starts a process for each message, and imports the app in it.
WAIT_FOR_A_NEW_NODE = 120
PAUSE_AFTER_A_FAILURE = 30
POLL = 0.2

ADVICE = (
    "To say which client it is, its app must call fedforget.flower.join, and it must be started "
    "with --node-config \"fedforget-client='NAME'\"."
)


class Roster:
    """Stands in for the grid, so that a strategy samples only named clients that are not excluded.

    A node that does not give its name is left out and asked again. It never ends the run.
    """

    def __init__(self, grid: Grid, excluded: Callable[[], Collection[str]]) -> None:
        self._grid, self._excluded = grid, excluded
        self._names: dict[int, str] = {}  # in the order that they were learned
        self._last_names: dict[int, str] = {}  # also of nodes that have gone since they replied
        self._sites: set[int] = set()
        self.privacy_signs: set[str] = set()  # of the nodes' mods
        self._lock = threading.Lock()  # Flower's legacy workflow lists the nodes from a thread
        self._name_queries = Queries(grid, IDENTIFY)
        self._next_query_at: dict[int, float] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def get_node_ids(self) -> list[int]:
        return [node for node in self._current_nodes() if self.is_allowed(node)]

    def get_nodes(self) -> list[Any]:
        allowed = set(self.get_node_ids())
        return [node for node in self._grid.get_nodes() if node.node_id in allowed]

    def is_allowed(self, node: int) -> bool:
        return node in self._last_names and self.name_of(node) not in self._excluded()

    def name_of(self, node: int) -> str:
        return self._last_names[node]

    def serve_open_jobs(self) -> None:
        """Have the nodes that are sites do their part: the leaving ones too, and any that join."""
        queries, asked = Queries(self._grid, SERVE), set[int]()
        while True:
            sites = [node for node in self._current_nodes() if node in self._sites]
            due = set(sites[:1] if is_simulated(self._grid) else sites) - asked
            queries.send(due)
            asked |= due
            for node, reply in queries.collect().items():
                if reply.has_error():
                    logger.warning("Node %d did not serve the job: %s", node, reply.error.reason)
            if not queries.pending.intersection(sites):
                return
            time.sleep(POLL)

    def _current_nodes(self) -> list[int]:
        """One for each client: Flower lists a restarted node's old id for up to a minute."""
        with self._lock:
            online = set(self._grid.get_node_ids())
            self._names = {node: name for node, name in self._names.items() if node in online}
            self._ask_for_names(online - self._names.keys())
            latest = {name: node for node, name in self._names.items() if node in online}
        return list(latest.values())

    def _ask_for_names(self, nameless: set[int]) -> None:
        """Only a new node is waited for, so a broken one does not delay every round."""
        queries, now = self._name_queries, time.monotonic()
        new = nameless - self._next_query_at.keys()
        due = {n for n in nameless - queries.pending if self._next_query_at.get(n, now) <= now}
        queries.send(due)
        self._next_query_at |= dict.fromkeys(due, now + PAUSE_AFTER_A_FAILURE)
        while True:
            for node, reply in queries.collect().items():
                self._take_name(node, reply)
            if not new & queries.pending or time.monotonic() > now + WAIT_FOR_A_NEW_NODE:
                break
            time.sleep(POLL)
        for node in new & queries.pending:
            logger.warning("Node %d is left out until it says which client it is.", node)

    def _take_name(self, node: int, reply: Message) -> None:
        answer = None if reply.has_error() else reply.content.config_records.get(RECORD)
        if not answer or not answer.get("client"):
            reason = reply.error.reason if reply.has_error() else "Its answer holds no name."
            is_gone = reply.has_error() and reply.error.code == ErrorCode.NODE_UNAVAILABLE
            logger.warning("Node %d is left out. %s %s", node, reason, "" if is_gone else ADVICE)
            return
        name = str(answer["client"])
        if name in self._names.values():
            logger.warning(
                'Node %d takes over as client "%s". Unless that client has restarted, two nodes '
                "have the same fedforget-client, and only this one trains.",
                node,
                name,
            )
        self._names[node] = self._last_names[node] = name
        self.privacy_signs.update(cast("list[str]", answer.get("privacy", [])))
        del self._next_query_at[node]
        if answer.get("is_site"):
            self._sites.add(node)
