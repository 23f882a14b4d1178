"""Rounds, requests, cancels, promotions and purges, in any order."""

import contextlib

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from fedforget import ServiceError
from tests.support.federation import Tiny

CLIENTS = ["a", "b", "c", "d"]
pick, methods = st.integers(0, 7), st.sampled_from(["conda", "retrain"])


@contextlib.contextmanager
def may_be_refused(*codes):
    try:
        yield
    except ServiceError as error:
        if error.code not in codes:
            raise


def test_no_erasure_is_undone_and_nothing_needed_is_destroyed(server):
    purges = []

    class Lineage(RuleBasedStateMachine):
        @initialize(method=methods)
        def register(self, method):
            self.tiny, self.requests = Tiny(server.service), []
            self.model = self.tiny.model
            for client in CLIENTS:
                self.tiny.host(client, count=6)
            self.tiny.train(*CLIENTS)
            self.forget("a", method, hold=False, at_once=True)

        def chosen(self, index):
            return self.requests[index % len(self.requests)].refresh()

        @rule(clients=st.sets(st.sampled_from(CLIENTS), min_size=1, max_size=2))
        def train(self, clients):
            with may_be_refused("forgotten-client", "training-held"):
                self.tiny.train(*clients)

        @rule(
            client=st.sampled_from(CLIENTS[:3]),
            method=methods,
            hold=st.booleans(),
            at_once=st.sampled_from([True, True, False]),
        )
        def forget(self, client, method, hold, at_once):
            with may_be_refused("method-unavailable"):
                filed = self.model.forget(clients=[client], method=method, hold_training=hold)
                self.requests.append(filed)
            if at_once:
                self.work()

        @rule()
        def work(self):
            server.run_next_job(self.model)

        @rule(index=pick, action=st.sampled_from(["cancel", "retry"]))
        def cancel_or_retry(self, index, action):
            with may_be_refused(
                "already-promoted", "still-running", "method-unavailable", "cancelled"
            ):
                getattr(self.chosen(index), action)()

        @rule(index=pick, set_aside=st.booleans(), and_purge=st.booleans())
        def promote(self, index, set_aside, and_purge):
            with may_be_refused("no-result", "cancelled", "overtaken", "training-went-on"):
                self.chosen(index).promote(override_reason="test", set_aside_rounds=set_aside)
            if and_purge:
                self.purge(index)

        @rule(index=pick)
        def purge(self, index):
            with may_be_refused("not-promoted"):
                purges.append(self.chosen(index).purge())

        @invariant()
        def the_head_holds_no_promoted_clients_update(self):
            """Walks the lineage: a client's round must have a later edit that removed it."""
            checkpoints = {c.id: c for c in self.model.checkpoints()}
            trained_by = {past.result_id: past.clients for past in self.model.rounds()}
            requests = {r.id: r for r in server.service.requests(model=self.model.name)}
            removed, present, step = set(), set(), checkpoints[self.model.refresh().head]
            assert not step.purged
            while step.parent_id:
                present |= set(trained_by.get(step.id, ())) - removed
                if step.kind == "unlearned":
                    applied = set(step.forgets) - set(checkpoints[step.parent_id].forgets)
                    removed |= {requests[name].info.clients[0] for name in applied}
                step = checkpoints[step.parent_id]
            assert not present & {
                r.info.clients[0] for r in requests.values() if r.info.promoted_at
            }

        def teardown(self):
            """Every request that still stands can be finished, if by the slower method."""
            if not hasattr(self, "model"):
                return
            while server.run_next_job(self.model):
                pass
            for request in self.requests:
                error = request.refresh().info.error
                assert error is None or "no recorded history" in error
            last = server.finish(
                self.model, clients=["c"], method="retrain", parameters={"seed": 1}
            )
            last.promote(override_reason="test")
            standing = [r for r in self.requests if r.refresh().state != "cancelled"]
            assert all(request.info.promoted_at for request in standing)
            last.purge()
            self.the_head_holds_no_promoted_clients_update()

    run_state_machine_as_test(
        Lineage,
        settings=settings(
            max_examples=20, stateful_step_count=25, suppress_health_check=list(HealthCheck)
        ),
    )
    assert len(purges) > 5, "too few runs got as far as a purge"
