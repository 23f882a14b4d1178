"""What each checkpoint was computed from, and so which data it has had to do with.

A checkpoint stores one `Step`. Its provenance is the steps of all its ancestors, read with the
model's declarations as they are today, so that one which is withdrawn counts no longer.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.provenance import Exposure, Provenance, Use, exposure
from fedforget.protocol.scope import Scope
from fedforget.protocol.spec import undeclared
from fedforget_server.registry import clients, exclusions
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Model

ANYONE = "/"  # no client can have this name

Ids = frozenset[int]
# The clients whose data took part, by the exclusions that were withheld and those edited since.
Uses = dict[tuple[Ids, Ids], frozenset[str]]


@dataclass(frozen=True)
class Step:
    """How one checkpoint, generator, reference or saved progress was made. Ids name exclusions."""

    sources: list[str] = field(default_factory=list)  # checkpoints
    clients: list[str] = field(default_factory=list)  # whose data took part
    withheld: list[int] = field(default_factory=list)  # by all of those clients, throughout
    left_out: list[int] = field(default_factory=list)  # for any part of a job
    edited: list[int] = field(default_factory=list)  # what an audit judged the result on
    kept: list[str] = field(default_factory=list)  # tensors that fresh weights did not replace
    data: dict[str, str] = field(default_factory=dict)  # each hosted set's SHA-256, by client
    by_pipeline: bool = False  # the operator's own system trained it

    @property
    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}


def of_a_round(db: Session, base: Checkpoint, names: list[str]) -> Step:
    """The service does not see a round's records, so only a site's word takes any out of it."""
    model_name = base.model_name
    members = clients.enrol(db, model_name, names) or [*clients.of_model(db, model_name).values()]
    any_acknowledged = any(member.acknowledged for member in members)
    in_force = exclusions.in_force(db, model_name) if any_acknowledged else []
    withheld = [row.id for row in in_force if exclusions.is_acknowledged(row, members)]
    return Step([base.id], names or [ANYONE], withheld)


class Lineage:
    """All of a model's checkpoints and exclusions, as one transaction sees them."""

    def __init__(self, db: Session, model: Model, *, trust_acknowledgements: bool = True) -> None:
        self._db, self.model, self._trust = db, model, trust_acknowledgements
        self._scopes: dict[Ids, Scope] = {}
        self._uses: dict[str, Uses] = {}
        self._provenances: dict[frozenset[object], Provenance] = {}

    @cached_property
    def exclusions(self) -> dict[int, Exclusion]:
        rows = select(Exclusion).filter_by(model_name=self.model.name).order_by(Exclusion.id)
        return {row.id: row for row in self._db.scalars(rows)}

    @cached_property
    def in_force(self) -> list[Exclusion]:
        return [row for row in self.exclusions.values() if not row.lifted]

    @cached_property
    def _rows(self) -> dict[str, Any]:
        columns = Checkpoint.id, Checkpoint.kind, Checkpoint.parent_id, Checkpoint.step
        rows = select(*columns).filter_by(model_name=self.model.name).order_by(Checkpoint.position)
        return {row.id: row for row in self._db.execute(rows)}

    def kind(self, checkpoint_id: str) -> str:
        return str(self._rows[checkpoint_id].kind)

    def step(self, checkpoint_id: str) -> Step:
        return Step(**self._rows[checkpoint_id].step)

    def line(self, checkpoint_id: str | None) -> list[str]:
        """It and its parents, newest first. A result's parent is what it was to replace."""
        line = []
        while checkpoint_id:
            line.append(checkpoint_id)
            checkpoint_id = self._rows[checkpoint_id].parent_id
        return line

    def ancestors(self, checkpoint_ids: Iterable[str]) -> set[str]:
        """These, and every checkpoint whose weights went into them."""
        found = set(checkpoint_ids)
        for row in reversed(self._rows.values()):
            if row.id in found:
                found.update(row.step.get("sources", ()))
        return found

    def descendants(self, checkpoint_ids: Iterable[str]) -> set[str]:
        found = set(checkpoint_ids)
        for row in self._rows.values():
            if found.intersection(row.step.get("sources", ())):
                found.add(row.id)
        return found

    def of(self, made: str | Step) -> Provenance:
        """Of a checkpoint, or of something that a step would make. Equal ones are one object."""
        step = Step([made]) if isinstance(made, str) else made
        if missing := [source for source in step.sources if source not in self._uses]:
            needed = self.ancestors(missing) - self._uses.keys()
            for checkpoint_id in filter(needed.__contains__, self._rows):
                kind = self.kind(checkpoint_id)
                self._uses[checkpoint_id] = self._fold(self.step(checkpoint_id), kind)
        uses = self._uses[made] if isinstance(made, str) else self._fold(step, "unlearned")
        if (key := frozenset(uses.items())) not in self._provenances:
            self._provenances[key] = [
                Use(None if ANYONE in names else names, self.scope(withheld), self.scope(edited))
                for (withheld, edited), names in uses.items()
            ]
        return self._provenances[key]

    def exposure(self, made: str | Step, scope: Scope) -> Exposure:
        return exposure(self.of(made), scope)

    def scope(self, ids: Iterable[int]) -> Scope:
        key = frozenset(ids)
        if key not in self._scopes:
            self._scopes[key] = exclusions.combined(self.exclusions[number] for number in key)
        return self._scopes[key]

    def _fold(self, step: Step, kind: str) -> Uses:
        withheld = Ids(step.withheld if self._trust or kind != "round" else ())
        parts = [item for source in step.sources for item in self._uses[source].items()]
        if step.clients:
            parts.append(((withheld, Ids()), frozenset(step.clients)))
        is_unknown = kind == "uploaded" or (kind == "registered" and not self.model.clean_start)
        if is_unknown or undeclared(step.kept, self.model.data_free):
            parts.append(((Ids(), Ids()), frozenset([ANYONE])))
        uses: Uses = {}
        for (without, edited), names in parts:
            key = without, edited.union(step.edited)
            uses[key] = uses[key] | names if key in uses else names
        return uses

    def cancelled_but_left_out(self, steps: Iterable[Step]) -> list[str]:
        """The cancelled requests whose data these steps lack, though nothing else names it."""
        left_out = (self.exclusions[number] for step in steps for number in step.left_out)
        named = self.scope(row.id for row in self.in_force)
        return sorted(
            {row.request_id for row in left_out if row.lifted == "cancelled" and row.scope - named}
        )
