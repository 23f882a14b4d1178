"""What went into some weights. It is written where weights and orders are handed out."""

from dataclasses import dataclass, field
from typing import Literal

from fedforget.protocol.provenance import UNKNOWN, Provenance, Use
from fedforget.protocol.scope import Scope, Selection

# "declared" are the registered weights, and "start" is where retraining begins.
Source = Literal["original", "upload", "declared", "start"]


@dataclass
class Ledger:
    sources: set[Source] = field(default_factory=set)
    # For each client whose data took part, what every one of its orders withheld.
    withheld: dict[str, Selection] = field(default_factory=dict)
    # Tensors that a fresh initialisation did not replace, and that may hold anyone's data.
    kept: set[str] = field(default_factory=set)

    def note_use(self, client: str, withheld: Selection) -> None:
        earlier = self.withheld.get(client, withheld)
        self.withheld[client] = withheld if earlier == withheld else earlier & withheld

    def include(self, other: "Ledger") -> None:
        self.sources |= other.sources
        self.kept |= other.kept
        for client, withheld in other.withheld.items():
            self.note_use(client, withheld)

    def provenance(self, of_the_start: Provenance) -> Provenance:
        """Apart from `kept`, which only a declaration can speak for."""
        uses = [
            Use(frozenset([client]), Scope(records={client: own.marks}, classes=own.classes))
            for client, own in self.withheld.items()
            if not own.everything
        ]
        for source in self.sources:
            uses += of_the_start if source == "start" else UNKNOWN
        return uses
