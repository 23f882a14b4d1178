"""FEDFORGET_ORACLE_STEPS=100000 runs the long form, and FEDFORGET_ORACLE_SEED another order."""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.oracle import tracer
from tests.oracle.in_process import InProcess
from tests.oracle.machine import Erasures

STEPS = int(os.environ.get("FEDFORGET_ORACLE_STEPS", 600))
SEED = int(os.environ.get("FEDFORGET_ORACLE_SEED", 0))
RUN = settings(
    max_examples=10,
    stateful_step_count=40,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
    report_multiple_bugs=False,
)


@pytest.fixture
def run_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDFORGET_ARCHITECTURES", tracer.ARCHITECTURE)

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
    assert min(tally[name] for name in ("passed", "inconclusive", "promotions", "receipts")) > 5
