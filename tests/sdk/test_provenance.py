"""`exposure`, against a world small enough to list every record of."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fedforget.protocol.marks import RecordIndex
from fedforget.protocol.provenance import EXPOSURES, UNKNOWN, Use, exposure
from fedforget.protocol.scope import Scope, hash_record_id

KEY = "00" * 32
CLIENTS = "abc"
# A client, a mark and a class. Nobody names "other", and which class a mark has is not known.
WORLD = list(itertools.product(CLIENTS, ["x", "y", "other"], range(3)))

clients = st.frozensets(st.sampled_from(CLIENTS))
marks = st.frozensets(st.sampled_from("xy"), min_size=1)
scopes = st.builds(
    Scope,
    st.frozensets(st.sampled_from(CLIENTS), max_size=1),
    st.dictionaries(st.sampled_from(CLIENTS), marks, max_size=2),
    st.frozensets(st.integers(0, 1), max_size=1),
)
uses = st.builds(Use, clients, scopes, scopes)


def records(scope):
    return {
        (client, mark, label)
        for client, mark, label in WORLD
        if client in scope.clients or mark in scope.at(client).marks or label in scope.classes
    }


@settings(max_examples=150)
@given(st.lists(uses, max_size=3), scopes)
def test_exposure_is_the_worst_that_any_record_has_had(provenance, scope):
    def of(use):
        seen = {r for r in records(scope) - records(use.withheld) if r[0] in use.clients}
        return "present" if seen - records(use.edited) else "edited" if seen else "never"

    assert exposure(provenance, scope) == max(["never", *map(of, provenance)], key=EXPOSURES.index)
    assert exposure(UNKNOWN, scope) == ("present" if scope else "never")


def index_of(values, ids=None):
    ids = ids or [str(row) for row in range(len(values))]
    return RecordIndex(KEY, ids, lambda: [np.array(values, dtype=np.float32)[:, None]])


@given(st.permutations(range(6)), st.integers(0, 5), st.booleans(), st.booleans())
def test_a_bound_record_is_found_again_in_any_order(order, row, had_ids, has_ids):
    names = [str(10 * n + 1) if had_ids else str(n) for n in range(6)]
    [bound] = index_of(range(6), names).bind([hash_record_id(KEY, names[row])]).values()
    moved = index_of(order, [str(10 * n + 1) for n in order] if has_ids else None)
    assert set(moved.rows(bound)) == {order.index(row)}


def test_a_record_with_an_id_of_its_own_does_not_take_its_twin_along():
    index = index_of([7, 7, 8], ["p-1", "p-2", "p-3"])
    [bound] = index.bind([hash_record_id(KEY, "p-1")]).values()
    assert index.rows(bound) == [0]
