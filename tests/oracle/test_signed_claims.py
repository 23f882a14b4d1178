"""FEDFORGET_ORACLE_STEPS=100000 runs the long form, and FEDFORGET_ORACLE_SEED another order."""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from fedforget.protocol.marks import RecordIndex
from fedforget.protocol.provenance import Use
from fedforget_server.erasures import inventory, lifecycle
from fedforget_server.registry import base_check
from fedforget_server.registry.provenance import Lineage
from tests.oracle import tracer
from tests.oracle.in_process import InProcess
from tests.oracle.machine import Erasures

STEPS = int(os.environ.get("FEDFORGET_ORACLE_STEPS", 600))
SEED = int(os.environ.get("FEDFORGET_ORACLE_SEED", 0))
RUN = settings(
    max_examples=min(STEPS // 120, 25),  # the first of each batch is a single step
    stateful_step_count=60,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
    report_multiple_bugs=False,
)


@pytest.fixture
def run_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDFORGET_ARCHITECTURES", tracer.ARCHITECTURE)
    monkeypatch.setattr(lifecycle, "LONGEST_BACK_OFF", 0)

    def run(steps):
        tally = Counter()
        with InProcess(tmp_path) as server:
            while tally["steps"] < steps:
                machine = seed(f"{SEED}/{tally['steps']}")(lambda: Erasures(server, tally))
                run_state_machine_as_test(machine, settings=RUN)
        return tally

    return run


@pytest.mark.timeout(300 + STEPS)
def test_every_signed_statement_agrees_with_the_bytes(run_machine):
    tally = run_machine(STEPS)
    print(dict(tally))
    seen = ("passed", "inconclusive", "promotions", "receipts", "batches")
    assert min(tally[name] for name in seen) > 5


def _never_whatever_it_saw(monkeypatch):
    monkeypatch.setattr(Use, "touches", lambda *_: False)


def _orders_that_withhold_nothing(monkeypatch):
    monkeypatch.setattr(RecordIndex, "rows", lambda index, marks: [])


def _records_bound_to_their_place(monkeypatch):
    monkeypatch.setattr(RecordIndex, "bind", lambda index, names: {n: [n] for n in names})


def _cancelled_requests_overlooked(monkeypatch):
    monkeypatch.setattr(Lineage, "cancelled_but_left_out", lambda lineage, steps: [])


def _a_purge_that_spares_every_result(monkeypatch):
    def results(db, lineage, *_):
        return {each for each in lineage._rows if lineage.kind(each) == "unlearned"}

    monkeypatch.setattr(inventory, "_head_line", results)


def _words_erased_from_one_request_alone(monkeypatch):
    monkeypatch.setattr(inventory.Stock, "_naming_any_of", lambda stock, batch: list(batch))


def _any_base_believed(monkeypatch):
    monkeypatch.setattr(base_check, "check", lambda *_, **__: None)


FAULTS = {
    _never_whatever_it_saw: "signed as gone",
    _orders_that_withhold_nothing: "signed as gone|a record survived",
    _any_base_believed: "old weights brought",
}
RARER_FAULTS = {
    _records_bound_to_their_place: "signed as gone|records|a record survived",
    _cancelled_requests_overlooked: "no standing request names",
    _a_purge_that_spares_every_result: "marks survived",
    _words_erased_from_one_request_alone: "words survived",
}
PLANTED = FAULTS | RARER_FAULTS if "FEDFORGET_ORACLE_STEPS" in os.environ else FAULTS


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("plant", PLANTED)
@pytest.mark.slow
def test_the_oracle_catches_a_planted_fault(run_machine, monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=PLANTED[plant]):
        run_machine(20_000)
