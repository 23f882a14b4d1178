"""On the server, `Recorded`, or `RecordedWorkflow` for legacy strategies. On clients, `join`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedforget.flower.node import Node, join

if TYPE_CHECKING:
    from fedforget.flower.strategy import Recorded
    from fedforget.flower.workflow import RecordedWorkflow

__all__ = ["Node", "Recorded", "RecordedWorkflow", "join"]

_SERVER_SIDE = {"Recorded": "strategy", "RecordedWorkflow": "workflow"}


def __getattr__(name: str) -> Any:
    """These import torch, which takes seconds. A node starts a process for every message."""
    if name not in _SERVER_SIDE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_SERVER_SIDE[name]}"), name)
