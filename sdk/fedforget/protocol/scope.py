"""Which data is to go. Records are named by keyed hashes, so a scope can outlive a purge."""

import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fedforget.protocol.fields import Strict


def hash_record_id(key: str, record_id: str) -> str:
    return hmac.digest(bytes.fromhex(key), record_id.encode(), "sha256")[:16].hex()


@dataclass(frozen=True)
class Selection(Strict):
    """Some of one site's records. `fedforget.protocol.marks` says which ones a mark selects."""

    everything: bool = False
    marks: frozenset[str] = frozenset()
    classes: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return self.everything or bool(self.marks) or bool(self.classes)

    def __or__(self, other: "Selection") -> "Selection":
        return Selection(
            self.everything or other.everything,
            self.marks | other.marks,
            self.classes | other.classes,
        )

    def __and__(self, other: "Selection") -> "Selection":
        """What is known to be in both. A marked record of unknown class is not."""
        if self.everything or other.everything:
            return other if self.everything else self
        return Selection(False, self.marks & other.marks, self.classes & other.classes)

    def covers(self, other: "Selection") -> bool:
        return self.everything or (
            not other.everything and other.marks <= self.marks and other.classes <= self.classes
        )


@dataclass(frozen=True)
class Scope:
    """Some of a federation's records."""

    clients: frozenset[str] = frozenset()
    records: Mapping[str, frozenset[str]] = field(default_factory=dict)  # marks, by client
    classes: frozenset[int] = frozenset()

    @classmethod
    def union(cls, scopes: Iterable["Scope"]) -> "Scope":
        clients, classes = set[str](), set[int]()
        records: dict[str, set[str]] = {}
        for scope in scopes:
            clients |= scope.clients
            classes |= scope.classes
            for client, marks in scope.records.items():
                records.setdefault(client, set()).update(marks)
        frozen = {client: frozenset(marks) for client, marks in records.items()}
        return cls(frozenset(clients), frozen, frozenset(classes))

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

    def __bool__(self) -> bool:
        return bool(self.clients or self.records or self.classes)

    def __or__(self, other: "Scope") -> "Scope":
        return Scope.union([self, other])

    def __sub__(self, other: "Scope") -> "Scope":
        """What `other` is not known to cover."""
        records = {
            client: left
            for client, marks in self.records.items()
            if client not in other.clients and (left := marks - other.at(client).marks)
        }
        return Scope(self.clients - other.clients, records, self.classes - other.classes)

    def overlaps(self, other: "Scope") -> bool:
        """Whether `other` names one of these clients, records or classes, or a record's client."""
        return self - other != self
