"""The assumptions that only the worker knows of, and what it can see of each."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

from fedforget.ml.federation.rounds import Federation
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.protocol import assumptions
from fedforget.protocol.findings import Assumption
from fedforget.protocol.orders import FEWEST_SCORED, Census
from fedforget.protocol.scope import Scope
from fedforget.protocol.spec import listed
from fedforget_server.erasures.assignments import Assignment, Plan

# Two people can have the same values, so a few copies are only noted. This share is no chance.
COPIED_SHARE = 0.25
USUAL_CHANGE = 0.25  # in the size of a site's data, since its last round
CHANCE_SHARE = 0.01  # of a hold-out: so few equal records may be different people's
DISTINCT_SHARE = 0.95  # below this, equal values are usual in this kind of data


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
        note = f"{holdout_copies} of its records were copies of those to forget, and were left out."
        yield replace(assumptions.HOLDOUT, note=note if holdout_copies else "")
    if plan.forget.named_clients:
        yield _of_copies(federation)
    if any(
        not row.names_people
        for row in plan.exclusions
        if row.records and row.scope.overlaps(plan.forget)
    ):
        yield _of_record_ids(assignment)
    if assignment.names_people:
        yield _of_people(assignment)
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


def _of_record_ids(assignment: Assignment) -> Assumption:
    if assignment.has_unchecked_ids:
        note = "Their site did not answer, so nobody has checked them. Start it, then retry."
    elif assignment.has_records_out_of_sight:
        note = (
            "Their site no longer has records with those values, and has only row numbers for ids, "
            "so it may hold them in another form. Start it on the file that they were in."
        )
    else:
        return replace(assumptions.RECORD_IDS, note="Each was found at its site.")
    return replace(assumptions.RECORD_IDS, status="in-doubt", note=note)


def _of_people(assignment: Assignment) -> Assumption:
    if not (silent := assignment.unanswered_sites):
        return replace(assumptions.SUBJECTS, note="Every site that was asked has answered.")
    names = listed([assignment.plan.clients[name].pseudonym for name in silent])
    note = (
        f"Site {names} did not answer, or lists no subjects, so it may hold some. "
        "Start it with `subjects`, then retry."
    )
    return replace(assumptions.SUBJECTS, status="in-doubt", note=note)


def _of_copies(federation: Federation) -> Assumption:
    """Among hosted sites. A remote one is not sent fingerprints of other sites' records."""
    hosted = {name: s for name, s in federation.sites.items() if isinstance(s, LocalSite)}
    named = Scope(federation.forget.clients, federation.forget.records)
    forgotten = [
        fingerprint
        for name in named.named_clients & hosted.keys()
        for fingerprint in compress(
            hosted[name].index.fingerprints, hosted[name].selected(named.at(name)).tolist()
        )
    ]
    if not forgotten:
        return assumptions.NO_COPIES
    staying = [
        fingerprint
        for name, site in hosted.items()
        for fingerprint in compress(
            site.index.fingerprints, (~site.selected(federation.exclude.at(name))).tolist()
        )
    ]
    distinct = set(staying)
    if not (copies := sum(fingerprint in distinct for fingerprint in forgotten)):
        is_complete = federation.retained | named.named_clients <= hosted.keys()
        return replace(assumptions.NO_COPIES, status="tested" if is_complete else "trusted")
    note = f"{copies} of the {len(forgotten)} records have an exact copy at this or another site."
    is_chance = copies < max(FEWEST_SCORED, COPIED_SHARE * len(forgotten))
    if is_chance or len(distinct) < DISTINCT_SHARE * len(staying):
        return replace(assumptions.NO_COPIES, status="untested", note=f"{note} It may be chance.")
    return replace(assumptions.NO_COPIES, status="in-doubt", note=f"{note} Forget those too.")
