"""All that methods and audits know of a site."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from fedforget.errors import FedforgetError
from fedforget.ml.models.weights import Weights
from fedforget.protocol.orders import Order, Summary

Inputs = Mapping[str, Weights]


@dataclass(frozen=True)
class Reply:
    summary: Summary
    weights: Weights = field(default_factory=dict)


class SiteAbsentError(FedforgetError):
    """A site did not answer by its deadline."""


class Site(Protocol):
    def begin(self, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        """Hand over an order. Calling the result waits for its reply, so sites work together."""
