import subprocess
import sys

import pytest

from benchmarks.documents import write_block
from benchmarks.quality.measures import gap, lands
from tests.support.processes import ROOT, environment

RETRAININGS = [
    {"test": t, "forgotten": f, "backdoor": 5} for t, f in [(80, 60), (80, 66), (80, 63)]
]


@pytest.mark.parametrize(
    ("change", "does_land"),
    [
        ({"test": 80.9}, True),
        ({"test": 81.1}, False),
        ({"test": 78.9}, False),
        ({"forgotten": 68}, True),
        ({"forgotten": 70}, False),
        ({"backdoor": 0}, True),
        ({"backdoor": 7.1}, False),
    ],
)
def test_landing_is_within_a_tolerance_or_the_retrainings_range(change, does_land):
    assert lands(RETRAININGS[2] | change, RETRAININGS) == does_land


def test_gaps_on_either_side_do_not_cancel():
    assert gap({"test": 83, "forgotten": 60, "backdoor": 5}, RETRAININGS) == 2


def test_only_the_named_block_of_a_page_is_written(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- a -->\n<!-- end -->\n<!-- b -->\nkept\n<!-- end -->\n")
    for text in ("old\n", "new \\1\n"):
        write_block(page, "a", text)
    assert page.read_text() == "<!-- a -->\nnew \\1\n<!-- end -->\n<!-- b -->\nkept\n<!-- end -->\n"


def test_the_quality_benchmark_runs_and_resumes(tmp_path):
    command = [sys.executable, "-m", "benchmarks.quality", "--seeds", "1"]
    command += ["--data-dir", tmp_path, "--cache-dir", tmp_path]
    command += ["--only", "breast-cancer/poisoned-client"]

    first, again = (
        subprocess.check_output(command, cwd=ROOT, env=environment(), text=True) for _ in range(2)
    )

    assert all(f"| {name} |" in first for name in ("auto", "ConDa", "PGA", "FedEraser", "NoT"))
    assert again == first  # with the same timings, so nothing was run twice
