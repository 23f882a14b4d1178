"""An operator who does anything in any order, and an officer who believes only the bytes.

The machine keeps its own account of which records each request named. It never asks the service
what a checkpoint saw: it reads the marks.
"""

import contextlib
import hashlib
import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import date

import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from fedforget import FedforgetError, ServiceError
from fedforget.evidence import statements
from fedforget.evidence.digests import commitment
from tests.oracle import tracer
from tests.oracle.tracer import CLASSES, CLIENTS, EVERY_RECORD, PER_CLIENT, RECORDS, UNSEEN

OVERRIDE = "agreed by the board"
QUICK = {
    "auto": {"rounds": 1, "max_cost": 10},
    "retrain": {},
    "conda": {"alpha": 0.5},
    "fedcare": {"steps": 2, "recovery_rounds": 1},
    "external": {},
    "pipeline": {"rounds": 1},
}

picks, clients = st.integers(0, 11), st.sampled_from(CLIENTS)
usually, rarely = st.sampled_from([True, True, False]), st.sampled_from([False, False, True])
scopes = st.one_of(
    st.tuples(st.just("client"), clients),
    st.tuples(st.just("records"), clients, st.sets(st.integers(0, 3), min_size=1, max_size=2)),
    st.tuples(st.just("person"), st.sampled_from([0, 1, PER_CLIENT + 2])),
    st.tuples(st.just("class"), st.integers(0, 1)),
)
how_far = st.sampled_from(["computed", "promoted", "purged", "filed"])
methods = st.sampled_from(["retrain", "retrain", *QUICK])


@dataclass
class Case:
    request: object
    records: set[int]  # what it named, as the officer understands it
    words: list[str]  # its ids and free text
    opening: dict
    leaver: str | None
    # A person's records that no site had when they asked. A site that gets one may leave it out.
    later_records: set[int] = field(default_factory=set)
    result: str | None = None  # the SHA-256 of the checkpoint that its report is about
    is_exact: bool = False
    hosted: set[int] = field(default_factory=set)  # what that result could have learned
    may_outlive_the_purge: set[str] = field(default_factory=set)
    batch: list = field(default_factory=list, compare=False, repr=False)  # promoted with one result
    is_readmitted: bool = False
    seen: tuple = ()

    @property
    def stands(self):
        return self.request.state != "cancelled" and not self.is_readmitted


@contextlib.contextmanager
def may_be_refused(*codes):
    try:
        yield
    except ServiceError as error:
        if error.code not in codes:
            raise


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Erasures(RuleBasedStateMachine):
    def __init__(self, server, tally: Counter):
        super().__init__()
        self.server, self.service, self.tally = server, server.service, tally
        self.cases, self.hosted, self.rounds, self.purged = [], {}, 0, set()
        self.replaced_head, self.uploads = None, set()

    @initialize(
        clean_start=st.booleans(), holdout=usually, scope=scopes, method=methods, to=how_far
    )
    def register(self, clean_start, holdout, scope, method, to):
        torch.manual_seed(0)
        self.server.start_afresh()
        self.model = self.service.register_model(
            "tracer",
            tracer.Tracer(),
            architecture=tracer.ARCHITECTURE,
            input_shape=(2,),
            input_dtype="int64",
            training={"lr": 0.5},
            privacy={},
            clean_start=clean_start,
        )
        for client in CLIENTS:
            self.upload_dataset(client, 0, with_ids=client in "ab", with_purged=False)
        if holdout:
            self.upload_holdout(leak=[])
        self.train(set("abc"), careless=False)  # "d" joins late
        self.train(set(CLIENTS), careless=False)
        self.forget(scope, method, to)

    # What the bytes say.

    def checkpoint(self, checkpoint_id):
        return self.service.transport.read(f"/checkpoints/{checkpoint_id}/file")

    def head(self):
        return self.checkpoint(self.model.refresh().head)

    def marks(self, content):
        return tracer.marks_in(tracer.tensors_in(content))

    def named(self, among=lambda case: True):
        return {r for case in self.cases if case.stands and among(case) for r in case.records}

    def may_be_left_out(self):
        return {record for case in self.cases if case.stands for record in case.later_records}

    def chosen(self, pick):
        return self.cases[-1 - pick % len(self.cases)] if self.cases else None

    def new_head(self, content):
        for case in self.cases:
            if case.request.info.promoted_at:
                case.may_outlive_the_purge.add(sha256(content))

    # What the operator does.

    @rule(members=st.sets(clients, min_size=1, max_size=3), careless=rarely)
    def train(self, members, careless):
        """A careless site goes on training on forgotten records, which the service cannot see."""
        base, barred = tracer.tensors_in(self.head()), set() if careless else self.named()
        used = {name: sorted(set(RECORDS[name]) - barred) for name in sorted(members)}
        updates = {n: (tracer.trained_on(base, own), len(own)) for n, own in used.items() if own}
        # Learning an erased record again can look like going back to the old weights.
        with may_be_refused("forgotten-client", "empty-round", *["wrong-base"] * careless):
            self.model.record_round(self.rounds + 1, updates)
            self.rounds += 1
            self.new_head(self.head())

    @rule(client=clients)
    def restart_the_trainer_on_its_old_weights(self, client):
        """Only weights with erased marks: a base that is merely old is the trainer's word."""
        if self.replaced_head is None:
            return
        erased = self.named(lambda case: case.request.info.promoted_at)
        if not erased & self.marks(self.replaced_head) - self.marks(self.head()):
            return
        update = tracer.trained_on(tracer.tensors_in(self.replaced_head), [])
        with may_be_refused("forgotten-client", "wrong-base"):
            self.service.model("tracer").record_round(self.rounds + 1, {client: (update, 1)})
            raise AssertionError("old weights brought erased data back")

    @rule(client=clients, order=st.integers(0, 3), with_ids=st.booleans(), with_purged=rarely)
    def upload_dataset(self, client, order, with_ids, with_purged):
        records = [r for r in RECORDS[client] if with_purged or r not in self.purged]
        random.Random(order).shuffle(records)
        ids = [f"patient-{r:03}-id" if with_ids else str(row) for row, r in enumerate(records)]
        if not records:
            return
        try:
            people = map(tracer.person_of, records)
            self.model.upload_dataset(
                client, *tracer.data_of(records), ids if with_ids else None, people
            )
        except ServiceError as error:
            if error.code != "forgotten-records":
                raise
            assert (self.purged | self.may_be_left_out()) & set(records), (
                "other people's records were refused"
            )
        else:
            assert not self.purged & set(records), "purged records were stored again"
            self.hosted[client] = dict(zip(records, ids, strict=True))

    @rule(leak=st.lists(st.sampled_from(EVERY_RECORD), max_size=2, unique=True))
    def upload_holdout(self, leak):
        self.model.upload_holdout(*tracer.data_of([*UNSEEN, *sorted(set(leak) - self.purged)]))

    @rule(scope=scopes, method=methods, to=how_far)
    def forget(self, scope, method, to):
        kind, target, *rows = scope
        words = [f"the-reason-of-case-{len(self.cases):03}"]
        if kind == "client":
            asked, records = {"clients": [target]}, set(RECORDS[target])
        elif kind == "person":
            asked = {"subjects": [tracer.person_of(target)]}
            left = self.named(lambda case: case.leaver and case.request.info.promoted_at)
            records = {
                r
                for r in self.hosted_records() - left
                if [tracer.person_of(r)] == asked["subjects"]
            }
        elif kind == "class":
            asked = {"classes": [target]}
            records = {r for r in EVERY_RECORD if r % CLASSES == target}
        else:
            records = {RECORDS[target][row] for row in rows[0]} & self.hosted[target].keys()
            asked = {"client": target, "ids": [self.hosted[target][r] for r in sorted(records)]}
            words += [name for name in asked["ids"] if not name.isdecimal()]
        if not records:
            return
        parameters = QUICK[method]
        if method == "external":  # with these marks wiped, and any others that it happens to have
            weights = tracer.tensors_in(self.head())
            weights["marks.weight"][sorted(records)] = 0
            upload = self.model.upload_checkpoint(weights)
            self.uploads.add(upload.sha256)
            parameters = {"checkpoint": upload.id}
        reference, received_on = f"case-{len(self.cases)}", date(2020, 1, 1 + len(self.cases) % 28)
        with may_be_refused("method-unavailable", "nothing-left"):
            request = self.model.forget(
                **asked,
                method=method,
                parameters=parameters,
                reason=words[0],
                reference=reference,
                received_on=received_on,
            )
            filed = request.info.reference, request.info.received_on
            assert filed == (reference, received_on), "a case was dropped"
            opening = self.server.http.get(f"/unlearn-requests/{request.id}/scope").json()
            leaver = target if kind == "client" else None
            theirs = {r for r in EVERY_RECORD if [tracer.person_of(r)] == asked.get("subjects")}
            self.cases.append(Case(request, records, words, opening, leaver, theirs - records))
        if to != "filed":
            self.work()
        if to in {"promoted", "purged"}:
            self.promote(0, override=True, set_aside=False, and_purge=to == "purged")

    @rule(
        several=st.lists(scopes, min_size=2, max_size=4),
        method=st.sampled_from(["retrain", "auto", "pipeline"]),
        withdrawn=st.none() | picks,
        to=how_far,
    )
    def forget_a_backlog(self, several, method, withdrawn, to):
        for scope in several[:-1]:
            self.forget(scope, method, "filed")
        if withdrawn is not None:
            self.cancel_or_retry(withdrawn % 2, "cancel", at_once=False)
        self.forget(several[-1], method, to)

    @rule(mistake=scopes, meant=scopes)
    def cancel_a_mistake_after_the_next_job(self, mistake, meant):
        self.forget(mistake, "retrain", "computed")
        self.forget(meant, "retrain", "computed")
        self.cancel_or_retry(1, "cancel", at_once=False)
        self.promote(0, override=True, set_aside=False, and_purge=False)

    @rule()
    def work(self):
        self.server.run_next_job(self.model)
        if waiting := self.model.fetch_info().open_run:
            self.retrain_in_the_pipeline(self.service.request(waiting).start_run())
            self.server.run_next_job(self.model)
        self.every_report_is_true()

    def retrain_in_the_pipeline(self, run):
        used = {name: sorted(own.keys() - self.named()) for name, own in self.hosted.items()}
        updates = {
            n: (tracer.trained_on(run.weights, own), len(own)) for n, own in used.items() if own
        }
        try:  # each round only adds noise of its own, so it may look like anything
            run.record_round(1, updates, trust_base=True)
        except FedforgetError:
            self.service.request(run.info.request_id).cancel()
        else:
            run.finish()

    @rule(pick=picks, action=st.sampled_from(["cancel", "retry"]), at_once=usually)
    def cancel_or_retry(self, pick, action, at_once):
        if case := self.chosen(pick):
            with may_be_refused(
                "already-promoted", "still-running", "method-unavailable", "nothing-left", "purged"
            ):
                getattr(case.request, action)()
            if at_once:
                self.work()

    @rule(pick=picks, override=usually, set_aside=usually, and_purge=st.booleans())
    def promote(self, pick, override, set_aside, and_purge):
        if (case := self.chosen(pick)) and not case.request.info.promoted_at:
            before = self.head()
            erased = self.named(lambda other: other.is_exact and other.request.info.promoted_at)
            with may_be_refused(
                *("no-result", "cancelled", "overtaken", "training-went-on", "not-passed"),
                *("lacks-cancelled-data", "sites-unanswered"),
            ):
                done = case.request.promote(
                    override_reason=OVERRIDE if override else None, set_aside_rounds=set_aside
                )
                self.every_report_is_true()
                self.check_promotion(case, done, before, erased, override)
        if and_purge:
            self.purge(pick)

    @rule(pick=picks)
    def purge(self, pick):
        if (case := self.chosen(pick)) and not case.request.info.purged_at:
            with may_be_refused("not-promoted"):
                waiting = [other for other in self.cases if not other.request.info.purged_at]
                case.request.purge()
                self.every_report_is_true()
                assert [other for other in waiting if other.request.info.purged_at] == case.batch
                self.check_purge(case.batch)

    @rule(client=clients)
    def readmit(self, client):
        with may_be_refused("erasure-unfinished"):
            self.model.readmit(client, "new consent")
            for case in self.cases:
                case.is_readmitted |= case.leaver == client and case.stands
            self.purged = self.named(lambda case: case.request.info.purged_at)

    @rule()
    def restart(self):
        self.server.crash_and_restart(self.model)

    # What the officer checks.

    @invariant()
    def count_the_step(self):
        self.tally["steps"] += 1

    @invariant()
    def every_report_is_true(self):
        listed = {request.id: request.info for request in self.service.requests()}
        assert len(listed) == len(self.cases)
        for case in self.cases:
            info = case.request.info = listed[case.request.id]
            if info.checkpoint_id and case.seen != (info.job_id, info.checkpoint_id):
                case.seen = info.job_id, info.checkpoint_id
                self.check_report(case)

    def check_report(self, case):
        path = f"/unlearn-requests/{case.request.id}/report"
        signed = statements.read(self.server.http.get(path).json())
        report, content = signed.predicate, self.checkpoint(signed.subject_name)
        case.result, case.is_exact = sha256(content), report["exact"]
        case.hosted = {record for records in self.hosted.values() for record in records}
        assert signed.subject_sha256 == case.result
        assert report["request"] == case.request.id, "the report is about another request"
        assert report["scope"]["commitment"] == commitment(**case.opening)
        assert report["verdict"] == case.request.verdict
        others = (other.request.id for other in self.cases if other is not case)
        assert not any(each in str(report) for each in others), "it names another request"
        # Tests can clear a class. They have no power over so few records: only exactness passes.
        is_cleared = any(check["outcome"] == "cleared" for check in report["checks"])
        if report["exact"] or (
            report["verdict"] == "passed" and not (is_cleared and report["scope"]["classes"])
        ):
            assert not case.records & self.marks(content), "it is signed as gone, and is not"
        self.tally[report["verdict"]] += 1

    def check_promotion(self, case, done, before, erased, override):
        head = self.head()
        was, now = self.marks(before), self.marks(head)
        assert sha256(head) == case.result
        assert not erased & now - was, "a promotion brought erased data back"
        carried = [other for other in self.cases if other.request.id in done.requests]
        assert case in carried
        for other in carried:
            assert override or other.request.verdict == "passed"
            assert not (other.is_exact and other.records & now)
            other.may_outlive_the_purge |= {other.result, *(each.result for each in carried)}
            other.batch = [each for each in carried if each.request.job_id == other.request.job_id]
        if case.is_exact and case.request.info.method == "retrain" and not done.rounds_set_aside:
            lost = (was & case.hosted) - now - self.named() - self.may_be_left_out()
            assert not lost, "it lacks data that no standing request names"
        self.replaced_head = before
        self.new_head(head)
        self.tally["promotions"] += 1

    def check_purge(self, batch):
        records = {record for case in batch for record in case.records}
        later_records = {record for case in batch for record in case.later_records}
        self.purged |= records
        objects = [(sha256(each), tracer.tensors_in(each)) for each in self.server.objects()]
        stored = set()
        for tensors in (tensors for _, tensors in objects if "inputs" in tensors):
            held = set(tensors["inputs"][:, 0].tolist())
            stored |= set() if held & set(UNSEEN) else held
            # A record that no site holds any more cannot be recognised in the hold-out.
            assert not held & records & self.hosted_records(), "a record survived"
        others = self.hosted_records() - records
        assert others - later_records <= stored <= others, "other people's records are gone"
        for case in batch:
            self.check_receipt(case, objects)
        for client, own in self.hosted.items():
            self.hosted[client] = {r: name for r, name in own.items() if r in stored}
        shown = b"".join(
            self.server.http.get(f"/unlearn-requests/{other.request.id}/scope").content
            for other in self.cases
        )
        everything = self.server.every_byte() + shown
        words = (word for case in batch for word in case.words)
        assert not [word for word in words if word.encode() in everything], "words survived"
        self.tally["batches"] += len(batch) > 1

    def check_receipt(self, case, objects):
        path = f"/unlearn-requests/{case.request.id}/receipt"
        receipt = statements.read(self.server.http.get(path).json()).predicate
        assert receipt["scope_commitment"] == commitment(**case.opening)
        assert receipt["verdict"] == case.request.verdict
        count = sum(i["count"] for i in receipt["destroyed"] if i["kind"] == "hosted records")
        own = case.records & self.hosted_records()
        assert len(own) <= count <= len(own | case.later_records), "it counts others' records"
        admitted = {
            self.service.checkpoint(checkpoint_id).sha256
            for remainder in receipt["remains"]
            for checkpoint_id in remainder.get("checkpoints", ())
        }
        waiting = [c for c in self.cases if c.stands and not c.request.info.promoted_at]
        needed = {other.result for other in waiting} | case.may_outlive_the_purge
        if any(other.request.state == "queued" for other in waiting):
            needed |= self.uploads
        for digest, tensors in objects:
            if case.records & tracer.marks_in(tensors):
                assert digest in needed, "weights with the data's marks survived"
                assert digest in admitted, "the receipt is silent on what survived"
        self.tally["receipts"] += 1

    def hosted_records(self):
        return {record for records in self.hosted.values() for record in records}

    @invariant()
    def no_job_fails_without_cause(self):
        for error in (case.request.info.error for case in self.cases):
            assert not error or any(
                c in error for c in ("cannot run", "records left", "5 times")
            ), error
