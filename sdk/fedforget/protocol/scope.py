"""Which data is to go. Records are named by keyed hashes, so a scope can outlive a purge."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field

from fedforget.protocol.fields import Strict


def hash_record_id(key: str, record_id: str) -> str:
    return hmac.digest(bytes.fromhex(key), record_id.encode(), "sha256")[:16].hex()


@dataclass(frozen=True)
class Selection(Strict):
    """Some of one site's records."""

    everything: bool = False
    records: frozenset[str] = frozenset()
    classes: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return self.everything or bool(self.records) or bool(self.classes)


@dataclass(frozen=True)
class Scope:
    """Some of a federation's records."""

    clients: frozenset[str] = frozenset()
    records: Mapping[str, frozenset[str]] = field(default_factory=dict)
    classes: frozenset[int] = frozenset()

    def at(self, client: str) -> Selection:
        return Selection(
            client in self.clients, self.records.get(client, frozenset()), self.classes
        )

    @property
    def named_clients(self) -> frozenset[str]:
        """The clients that leave, and those that lose named records."""
        return self.clients | frozenset(self.records)

    @property
    def is_whole_clients(self) -> bool:
        return not self.classes and self.named_clients == self.clients

    def __or__(self, other: "Scope") -> "Scope":
        records = {
            client: self.at(client).records | other.at(client).records
            for client in {*self.records, *other.records}
        }
        return Scope(self.clients | other.clients, records, self.classes | other.classes)

    def overlaps(self, other: "Scope") -> bool:
        """Whether both name the same client, record or class."""
        return bool(
            self.clients & other.clients
            or self.classes & other.classes
            or any(ids & other.at(client).records for client, ids in self.records.items())
        )
