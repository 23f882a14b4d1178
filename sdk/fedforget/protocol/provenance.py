"""Which data took part in making some weights, and the one question that is asked of that."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from fedforget.protocol.scope import Scope

Exposure = Literal["never", "edited", "present"]
EXPOSURES: tuple[Exposure, ...] = ("never", "edited", "present")  # from best to worst


@dataclass(frozen=True)
class Use:
    """All the data of these clients took part, except what was `withheld`."""

    clients: frozenset[str] | None  # None: it may have been anyone's
    withheld: Scope = field(default_factory=Scope)
    edited: Scope = field(default_factory=Scope)  # what an audited edit has aimed at since

    @cached_property
    def withheld_or_edited(self) -> Scope:
        return self.withheld | self.edited

    def touches(self, scope: Scope, apart_from: Scope) -> bool:
        left = scope - apart_from
        if self.clients is None:
            return bool(left)
        clients = self.clients - apart_from.clients
        return bool(left.named_clients & clients or (left.classes and clients))


Provenance = Collection[Use]

UNKNOWN: Provenance = (Use(None),)


def exposure(provenance: Provenance, scope: Scope) -> Exposure:
    """How much weights with this provenance have had to do with the data in `scope`."""
    worst: Exposure = "never"
    for use in provenance:
        if use.touches(scope, use.withheld):
            if not use.edited or use.touches(scope, use.withheld_or_edited):
                return "present"
            worst = "edited"
    return worst


def is_no_worse(one: Provenance, other: Provenance, scope: Scope) -> bool:
    return EXPOSURES.index(exposure(one, scope)) <= EXPOSURES.index(exposure(other, scope))
