"""Between a worker's ledger and the step that is stored for what it made."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from fedforget.protocol.marks import rests_on_values_alone
from fedforget.protocol.scope import Selection
from fedforget_server.registry import exclusions
from fedforget_server.registry.provenance import Step
from fedforget_server.registry.tables.exclusions import Exclusion


@dataclass(frozen=True)
class Making:
    """What a worker recorded as it made some tensors."""

    sources: list[str]  # checkpoints
    withheld: Mapping[str, Selection]  # by client, for those whose data took part
    kept: list[str] = field(default_factory=list)


def out_of_sight(
    in_force: Collection[Exclusion], unknown: Mapping[str, Collection[str]]
) -> set[int]:
    """The exclusions that a site may not have been able to keep, whatever it was told.

    `unknown` are the marks that each remote site did not find. A record that is known only by its
    values may be there with other ones. After its promotion, it is expected to have been deleted.
    """
    promoted = exclusions.combined(row for row in in_force if row.promoted_checkpoint_id)
    lost, not_found = (
        set(),
        {name: set(marks) - promoted.at(name).marks for name, marks in unknown.items()},
    )
    for row in (row for row in in_force if row.client and not row.promoted_checkpoint_id):
        missing = not_found.get(row.client or "", set())
        for marks in (row.records or {}).values():
            if marks is None or (
                marks and rests_on_values_alone(marks) and missing.issuperset(marks)
            ):
                lost.add(row.id)
    return lost


def step_of(
    making: Making, seen: Collection[Exclusion], lost: Collection[int], data: dict[str, str]
) -> Step:
    """An exclusion counts as withheld only if every order that was given really covered it."""

    def was_withheld(exclusion: Exclusion) -> bool:
        scope = exclusion.scope
        concerned = (
            making.withheld.keys()
            if scope.classes
            else making.withheld.keys() & scope.named_clients
        )
        return all(
            exclusion.id not in lost and making.withheld[client].covers(scope.at(client))
            for client in concerned
        )

    return Step(
        sources=making.sources,
        clients=sorted(making.withheld),
        withheld=[row.id for row in seen if making.withheld and was_withheld(row)],
        left_out=[row.id for row in seen] if making.withheld else [],
        kept=making.kept,
        data=data,
    )
