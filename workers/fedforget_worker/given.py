"""The assumptions of a whole job that only the worker knows of, and what it can see of each."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fedforget.ml.federation.rounds import Federation
from fedforget.protocol import assumptions
from fedforget.protocol.findings import Assumption
from fedforget.protocol.orders import Census
from fedforget.protocol.spec import listed
from fedforget_server.erasures.assignments import Assignment, Plan

USUAL_CHANGE = 0.25  # in the size of a site's data, since its last round
CHANCE_SHARE = 0.01  # of a hold-out: so few equal records may be different people's


def assumptions_of(
    assignment: Assignment, federation: Federation, holdout_copies: int | None
) -> Iterator[Assumption]:
    """`holdout_copies` is None if there is no hold-out."""
    plan = assignment.plan
    if federation.census.keys() - plan.hosted.keys():
        yield assumptions.REMOTE_SITES
    if federation.census:
        yield _of_own_data(plan, federation)
    if holdout_copies is not None:
        note = (
            f"{holdout_copies} of its records were copies of those to forget, and were left out."
            if len(assignment.audited) == 1
            else "Any copies in it of this or another request's records were left out."
        )
        yield replace(assumptions.HOLDOUT, note=note if holdout_copies else "")
    if assignment.upload and any(row.promoted_checkpoint_id for row in plan.exclusions):
        note = "That can no longer be tested. Retraining here would settle it."
        yield replace(assumptions.UPLOAD, status="in-doubt", note=note)


def _of_own_data(plan: Plan, federation: Federation) -> Assumption:
    seen = Counter(census.first_rows for census in federation.census.values())
    if twice := sum(count for first_rows, count in seen.items() if first_rows and count > 1):
        note = f"{twice} sites begin with the same records. Give each its own file, then retry."
        return replace(assumptions.OWN_DATA, status="in-doubt", note=note)
    changes = {name: change_in_size(plan, name, own) for name, own in federation.census.items()}
    remote = {name: change for name, change in changes.items() if name not in plan.hosted}
    if far := [plan.clients[name].pseudonym for name, c in remote.items() if c > USUAL_CHANGE]:
        note = (
            f"Site {listed(far)} holds far more or fewer records than it last trained on. Start it "
            "on the right file; or, if this is the right one, record a round with it. Then retry."
        )
        return replace(assumptions.OWN_DATA, status="in-doubt", note=note)
    if changed := sum(c > (0 if name in remote else USUAL_CHANGE) for name, c in changes.items()):
        note = f"{changed} site(s) hold another number of records than they last trained on."
        return replace(assumptions.OWN_DATA, status="untested", note=note)
    return assumptions.OWN_DATA


def change_in_size(plan: Plan, name: str, census: Census) -> float:
    """As a share of what it last trained on. It is 0 where a change is accounted for."""
    client = plan.clients[name]
    is_the_same_file = census.first_rows and census.first_rows == client.trained_first_rows
    if is_the_same_file or client.examples <= 1:  # 1 is only an equal weight
        return 0
    if (kept := census.retained) > client.examples:
        return kept / client.examples - 1
    has_deleted = any(
        r.promoted_checkpoint_id and r.client in {None, name} for r in plan.exclusions
    )
    return 0 if has_deleted else max(1 - census.records / client.examples, 0)
