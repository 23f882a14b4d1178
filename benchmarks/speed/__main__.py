"""The service beside its peers. Run it on a quiet machine. It writes its tables into docs/."""

import argparse
import os
import signal
import sys
from pathlib import Path

import torch

from benchmarks.documents import DOCS, table, write_block
from benchmarks.speed import (
    backlog,
    callers,
    evidence,
    fleet,
    lists,
    loops,
    recording,
    shapes,
    transfers,
    unlearning,
    writers,
)
from benchmarks.speed.bench import Bench
from benchmarks.speed.rows import HEADER

PARTS = {
    "conda": [unlearning.conda, unlearning.conda_scaling],
    "fedcare": [unlearning.fedcare_cost],
    "gpu" if torch.cuda.is_available() else "cpu": [loops.loops],
    "recording": [recording.recording],
    "transfers": [transfers.transfers, transfers.large_checkpoint],
    "writers": [writers.writers],
    "agents": [fleet.far_agents],
    "hung": [fleet.hung_agent],
    "spread": [fleet.two_workers],
    "latency": [unlearning.tiny_job, evidence.command_line],
    "callers": [callers.careless_callers],
    "log": [evidence.audit_log],
    "lists": [lists.lists],
    "backlog": [backlog.batch, backlog.filing, backlog.purge_memory],
    "shapes": [shapes.shapes, transfers.pollers_during_an_upload, shapes.workers],
}
OTHER_PAGES = {"lists": "console.md", "backlog": "batches.md"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--cache-dir", type=Path, default=Path(".benchmark-cache"))
    parser.add_argument("--conda", type=Path, help="a clone of ConDa's authors' code")
    parser.add_argument("--fedosd", type=Path, help="a clone of zibinpan/FedOSD")
    parser.add_argument("--mlflow", type=Path, help="the mlflow program, installed with boto3")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = vars(parser.parse_args())
    names, bench = options.pop("only"), Bench(**options)
    bench.cache_dir.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for workers, as for the peers
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its servers stop too
    for name in names:
        lines = []
        for row in (row for measure in PARTS[name] for row in measure(bench)):
            print(*row.cells(), sep=" | ", file=sys.stderr)
            lines.append(row.cells())
        write_block(DOCS / OTHER_PAGES.get(name, "performance.md"), name, table(HEADER, lines))


main()
