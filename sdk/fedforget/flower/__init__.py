"""Flower's Message API: `Recorded` on the server, `join` on each client."""

from fedforget.flower.node import Node, join
from fedforget.flower.strategy import Recorded

__all__ = ["Node", "Recorded", "join"]
