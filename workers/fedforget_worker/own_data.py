"""The assumptions about one request's own data. None is judged on a batch, where it could hide."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import cached_property
from itertools import compress

from fedforget.ml.federation.rounds import Federation
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.protocol import assumptions
from fedforget.protocol.findings import Assumption
from fedforget.protocol.orders import FEWEST_SCORED
from fedforget.protocol.scope import Scope
from fedforget.protocol.spec import listed
from fedforget_server.erasures.assignments import Assignment, Exclusion, Plan, people

# Two people can have the same values, so a few copies are only noted. This share is no chance.
COPIED_SHARE = 0.25
DISTINCT_SHARE = 0.95  # below this, equal values are usual in this kind of data


def assumptions_by_request(
    assignment: Assignment, federation: Federation
) -> dict[str, list[Assumption]]:
    copies, out_of_sight = Copies(federation), assignment.out_of_sight()

    def of(rows: Sequence[Exclusion]) -> Iterator[Assumption]:
        if (scope := Scope.union(row.scope for row in rows)).named_clients:
            yield copies.of(scope)
        if any(row.names_people for row in rows):
            yield _of_people(assignment.plan, rows)
        elif any(row.records for row in rows):
            yield _of_record_ids(rows, out_of_sight)

    return {request_id: list(of(rows)) for request_id, rows in assignment.audited.items()}


def _of_record_ids(rows: Sequence[Exclusion], out_of_sight: Set[int]) -> Assumption:
    if any(row.unbound for row in rows):
        note = "Their site did not answer, so nobody has checked them. Start it, then retry."
    elif any(row.id in out_of_sight for row in rows):
        note = (
            "Their site no longer has records with those values, and has only row numbers for ids, "
            "so it may hold them in another form. Start it on the file that they were in."
        )
    else:
        return replace(assumptions.RECORD_IDS, note="Each was found at its site.")
    return replace(assumptions.RECORD_IDS, status="in-doubt", note=note)


def _of_people(plan: Plan, rows: Sequence[Exclusion]) -> Assumption:
    if not (silent := people.unanswered(rows, plan.exclude.clients)):
        return replace(assumptions.SUBJECTS, note="Every site that was asked has answered.")
    names = listed([plan.clients[name].pseudonym for name in silent])
    note = (
        f"Site {names} did not answer, or lists no subjects, so it may hold some. "
        "Start it with `subjects`, then retry."
    )
    return replace(assumptions.SUBJECTS, status="in-doubt", note=note)


class Copies:
    """Among hosted sites. A remote one is not sent fingerprints of other sites' records."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._hosted = {n: s for n, s in federation.sites.items() if isinstance(s, LocalSite)}

    @cached_property
    def _staying(self) -> tuple[set[str], int]:
        """The fingerprints of the records that stay, and the number of those records."""
        staying = [
            fingerprint
            for name, site in self._hosted.items()
            for fingerprint in compress(
                site.index.fingerprints,
                (~site.selected(self._federation.exclude.at(name))).tolist(),
            )
        ]
        return set(staying), len(staying)

    def _fingerprints(self, scope: Scope, client: str) -> list[str]:
        index = self._hosted[client].index
        if client in scope.clients:
            return index.fingerprints
        return [index.fingerprints[row] for row in set(index.rows(scope.records[client]))]

    def of(self, scope: Scope) -> Assumption:
        named, hosted = scope.named_clients, self._hosted.keys()
        if not (
            forgotten := [f for name in named & hosted for f in self._fingerprints(scope, name)]
        ):
            return assumptions.NO_COPIES
        distinct, staying = self._staying
        if not (copies := sum(fingerprint in distinct for fingerprint in forgotten)):
            is_complete = self._federation.retained | named <= hosted
            return replace(assumptions.NO_COPIES, status="tested" if is_complete else "trusted")
        note = (
            f"{copies} of the {len(forgotten)} records have an exact copy at this or another site."
        )
        is_chance = copies < max(FEWEST_SCORED, COPIED_SHARE * len(forgotten))
        if is_chance or len(distinct) < DISTINCT_SHARE * staying:
            return replace(
                assumptions.NO_COPIES, status="untested", note=f"{note} It may be chance."
            )
        return replace(assumptions.NO_COPIES, status="in-doubt", note=f"{note} Forget those too.")
