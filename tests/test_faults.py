"""The short form. FEDFORGET_FULL_FAULTS=1 runs every stage, over more than 200 requests."""

import os

import pytest

from tests.support.chaos import STAGES, Chaos


@pytest.mark.timeout(1800)
@pytest.mark.slow
def test_whatever_breaks_each_request_ends_exactly_once(stack, tmp_path):
    is_full = bool(os.environ.get("FEDFORGET_FULL_FAULTS"))
    with Chaos(stack, tmp_path) as chaos:
        restarted = chaos.run(
            *((STAGES, 32) if is_full else (["auditing: training a reference"], 2))
        )
        print(f"{len(chaos.filed)} requests; jobs were started again {restarted} times")
        assert restarted > 0
        assert len(chaos.filed) >= (200 if is_full else 12)
