"""On the server, `Recorded`, or `RecordedWorkflow` for legacy strategies. On clients, `join`.

The first two import torch, which takes seconds, and a node starts a process for every message.
"""

from fedforget.flower.node import Node, join
lazy from fedforget.flower.strategy import Recorded
lazy from fedforget.flower.workflow import RecordedWorkflow

__all__ = ["Node", "Recorded", "RecordedWorkflow", "join"]
