"""A model's checkpoints, laid out as a tree that grows downward."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from fedforget_server.registry.tables.checkpoints import Checkpoint


@dataclass
class Node:
    """A checkpoint; or, for rounds that follow one another, the last of them."""

    checkpoint: Checkpoint
    parent: "Node | None"
    row: int
    lane: int
    rounds: int = 1


def lay_out(checkpoints: Sequence[Checkpoint], head_id: str | None) -> list[Node]:
    """`checkpoints` are oldest first. The way to the head is lane 0."""
    parents = {checkpoint.id: checkpoint.parent_id for checkpoint in checkpoints}
    children = Counter(parents.values())
    trunk, step = set(), head_id
    while step:
        trunk.add(step)
        step = parents[step]
    nodes: list[Node] = []
    node_of: dict[str | None, Node] = {}
    lane_ends: dict[int, int] = {}
    for checkpoint in (c for c in checkpoints if c.kind != "uploaded"):
        parent = node_of.get(checkpoint.parent_id)
        is_only_child = children[checkpoint.parent_id] == 1
        if parent and is_only_child and _is_same_run(parent.checkpoint, checkpoint):
            node, parent.checkpoint, parent.rounds = parent, checkpoint, parent.rounds + 1
        else:
            if checkpoint.id in trunk or parent is None:
                lane = 0
            elif parent.lane and lane_ends[parent.lane] == parent.row:
                lane = parent.lane
            else:  # the first that is free all the way from the parent
                lane = next(n for n in count(1) if lane_ends.get(n, -1) < parent.row)
            node = Node(checkpoint, parent, len(nodes), lane)
            nodes.append(node)
            lane_ends[lane] = node.row
        node_of[checkpoint.id] = node
    return nodes


def _is_same_run(earlier: Checkpoint, later: Checkpoint) -> bool:
    return earlier.kind == later.kind == "round" and earlier.purged == later.purged
