"""The audit log at a million events, and the command line's start."""

import subprocess
import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial

from sqlalchemy import insert

from benchmarks.speed.bench import MB, Bench, memory_growth
from benchmarks.speed.rows import Row, medians, seconds, shown
from benchmarks.speed.unlearning import recorded
from fedforget.evidence import chain
from fedforget_server import log
from fedforget_server.log.tables import Event, EventClient
from tests.support.processes import Server, environment
from tests.support.stack import Stack

FEW, MANY, AT_ONCE = 1000, 1_000_000, 20_000
START = datetime(2100, 1, 1, tzinfo=UTC)
# Each matches either the last hundred events, or all the others.
FILTERS = {
    "model": {"model": "rare"},
    "client": {"client": "rare"},
    "actor and action": {"actor": "usual", "action": "checkpoint.downloaded"},
    "time": {"since": (START + timedelta(days=100)).isoformat()},
    "a busy client": {"client": "usual"},
    "model and action": {"model": "usual", "action": "round.committed"},
}
PEAK_OF_A_COMMAND = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def _fill_log(server: Server, count: int) -> None:
    for start in range(0, count, AT_ONCE):
        with server.backend.write() as db:
            (seq, previous), events = log.head(db), []
            for number in range(start, min(start + AT_ONCE, count)):
                is_rare, seq = number >= count - 100, seq + 1
                event = {
                    "seq": seq,
                    "time": log.timestamp(START + timedelta(days=100 * is_rare, seconds=number)),
                    "actor": "usual",
                    "action": "checkpoint.downloaded" if is_rare else "round.committed",
                    "model": "rare" if is_rare else "usual",
                    "request": None,
                    "clients": ["rare" if is_rare else "usual"],
                    "details": {"number": number, "sha256": previous},
                    "previous": previous,
                }
                previous = chain.event_hash(event)
                events.append({**event, "hash": previous})
            db.execute(insert(Event.__table__), events)
            named = [{"pseudonym": event["clients"][0], "seq": event["seq"]} for event in events]
            db.execute(insert(EventClient.__table__), named)
    if not server.backend.database.is_sqlite:
        with server.backend.write() as db:  # as autovacuum would have, while the log grew
            db.connection().exec_driver_sql("ANALYZE")


def _page(server: Server, filters: dict[str, str]) -> None:
    assert len(server.http.get("/audit-log", params=filters).json()["items"]) == 100


def audit_log(bench: Bench) -> Iterator[Row]:
    with Stack() as stack:
        for name, parts in {"SQLite": None, "Postgres": stack}.items():
            with bench.server(parts) as short, bench.server(parts) as long:
                _fill_log(short, FEW)
                _fill_log(long, MANY)
                times = {
                    by: medians(*(partial(_page, s, filters) for s in (long, short)), runs=21)
                    for by, filters in FILTERS.items()
                }
                by, (many, few) = max(times.items(), key=lambda item: item[1][0] / item[1][1])
                work = f"A log page at a million events, on {name}; the worst filter ({by})"
                yield Row(work, shown(many), f"At a thousand: {shown(few)}", many / few, at_most=2)
                if parts is None:
                    yield from _export_and_verify(short, long)


def _export_and_verify(short: Server, long: Server) -> Iterator[Row]:
    def export(server: Server) -> None:
        server.service.transport.download("/audit-log/export", server.folder / "log.jsonl")
        server.service.transport.download("/signing-key", server.folder / "key.pem")

    def verify(server: Server) -> None:
        verifying = ["-m", "fedforget", "verify", "log.jsonl", "--key", "key.pem"]
        command = [sys.executable, "-c", PEAK_OF_A_COMMAND, sys.executable, *verifying]
        said = subprocess.check_output(command, cwd=server.folder)
        peaks.append(1024 * int(said.split()[-1]))

    peaks: list[int] = []
    export(short)
    times = []
    growth = memory_growth(
        [long.process.child.pid], lambda: times.append(seconds(partial(export, long)))
    )
    ours = f"{shown(times[0])}, API memory +{growth / MB:.0f} MB"
    yield Row("Exporting a million events", ours, "100 MB", growth / (100 * MB), at_most=1)
    verify(short)
    ours = f"{shown(seconds(partial(verify, long)))}, {peaks[1] / MB:.0f} MB"
    against = f"A thousand: {peaks[0] / MB:.0f} MB"
    yield Row("Verifying them", ours, against, peaks[1] / peaks[0], at_most=1.2)


def command_line(bench: Bench) -> Iterator[Row]:
    with bench.server() as server:
        request = recorded(server, "mlp", (30,), 1, 2)[0].forget(clients=["site-0"]).wait()
        request.download_report(server.folder / "report.json")
        server.service.transport.download("/signing-key", server.folder / "key.pem")
        commands = {
            "--help": [],
            "verify": ["report.json", "--key", "key.pem"],
            "status": [request.id],
        }
        env = environment(url=server.url, token=server.settings["admin_token"])
        run = partial(subprocess.check_output, cwd=server.folder, env=env)
        importing, *times = medians(
            partial(run, [sys.executable, "-c", "import torch"]),
            *(
                partial(run, [sys.executable, "-m", "fedforget", c, *a])
                for c, a in commands.items()
            ),
        )
    for command, taken in zip(commands, times, strict=True):
        against = f"`import torch`: {shown(importing)}"
        yield Row(f"`fedforget {command}`", shown(taken), against, taken / importing, at_most=0.3)
