"""Which data took part in making some weights, and the one question that is asked of that."""

from collections.abc import Collection
from dataclasses import dataclass, field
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

    def touches(self, scope: Scope) -> bool:
        if self.clients is None:
            return bool(scope)
        return bool(scope.named_clients & self.clients or (scope.classes and self.clients))


Provenance = Collection[Use]

UNKNOWN: Provenance = (Use(None),)


def exposure(provenance: Provenance, scope: Scope) -> Exposure:
    """How much weights with this provenance have had to do with the data in `scope`."""
    worst: Exposure = "never"
    for use in provenance:
        seen = scope - use.withheld
        if use.touches(seen - use.edited):
            return "present"
        if use.touches(seen):
            worst = "edited"
    return worst


def is_no_worse(one: Provenance, other: Provenance, scope: Scope) -> bool:
    return EXPOSURES.index(exposure(one, scope)) <= EXPOSURES.index(exposure(other, scope))
