"""Serving a job in Flower's simulation, where nodes take turns on a few processes.

A job needs all of its sites at once. A node that kept a process until the job ended would starve
the others, so one node serves every partition.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from flwr.app import Context, RecordDict

if TYPE_CHECKING:
    from fedforget.agent import SiteAgent

PAUSE_WHEN_IDLE = 0.05


def every_partition(context: Context) -> list[Context]:
    return [
        replace(context, node_config={**context.node_config, "partition-id": n}, state=RecordDict())
        for n in range(int(context.node_config["num-partitions"]))
    ]


def serve_in_turn(agents: Sequence[SiteAgent], has_open_job: Callable[[], bool]) -> None:
    """One order at a time, since threads would share torch's random generator."""
    while True:
        worked = [agent.work_once() for agent in agents]
        if not any(worked):
            if not has_open_job():
                return
            time.sleep(PAUSE_WHEN_IDLE)
