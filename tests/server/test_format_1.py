"""A home that version 0.1.0 made, with a purged, a cancelled and an open request on the tracer."""

import shutil
import zipfile
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from fedforget.evidence.verification import verify_file
from fedforget_server.core.backend import Backend
from fedforget_server.core.settings import Settings
from tests.oracle import tracer
from tests.support.checks import refused
from tests.support.processes import ROOT, Server, run_cli


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDFORGET_ARCHITECTURES", tracer.ARCHITECTURE)
    with zipfile.ZipFile(Path(__file__).parent / "format-1/home.zip") as archive:
        archive.extractall(tmp_path / "old")
    return tmp_path / "old"


def copy_in_the_old_schema(old, settings):
    backend, source = (
        Backend(Settings(**settings)),
        sa.create_engine(f"sqlite:///{old}/fedforget.db"),
    )
    config, schema = Config(), sa.MetaData()
    config.set_main_option("script_location", str(ROOT / "migrations"))
    schema.reflect(source)
    with backend.database.engine.begin() as target, source.connect() as rows:
        config.attributes["connection"] = target
        command.upgrade(config, "0001")
        for table in (t for t in schema.sorted_tables if t.name != "alembic_version"):
            for row in rows.execute(table.select()).mappings():
                target.execute(
                    table.insert().values({k: v for k, v in row.items() if v is not None})
                )
            if (counted := table.autoincrement_column) is not None:
                sequence = sa.func.pg_get_serial_sequence(table.name, counted.name)
                target.execute(sa.select(sa.func.setval(sequence, sa.func.max(counted))))
    backend.store.prepare()
    for path in (old / "objects").iterdir():
        backend.store.put(path.name, path)
    backend.database.engine.dispose()


@pytest.mark.parametrize("how", ["in place", "on Postgres", "as a backup"])
def test_it_opens_whole_and_its_open_request_can_be_finished(how, old, tmp_path, request):
    settings = {"home": tmp_path / "home"}
    if how == "in place":
        shutil.copytree(old, tmp_path / "home", ignore=shutil.ignore_patterns("*.json", "*.zip"))
    elif how == "on Postgres":
        settings |= request.getfixturevalue("stack").fresh_settings()
        copy_in_the_old_schema(old, settings)
    else:
        assert run_cli("restore", old, **settings).stderr == ""
    key = old / "key.pem"

    with Server(tmp_path / "server", **settings | {"broker_url": "memory://localhost"}) as server:
        model = server.service.model("tracer")
        purged, cancelled, waiting = server.service.requests()

        assert [r.info.reason for r in (purged, cancelled, waiting)] == [
            None,
            "filed by mistake",
            "Mr Ek wrote",
        ]
        notes = [event.note for event in server.service.audit_log(request=waiting.id) if event.note]
        assert (
            notes == [waiting.info.extension_reason, "no dispute"] == ["eleven sites", "no dispute"]
        )
        assert (
            server.http.get(f"/unlearn-requests/{waiting.id}/scope").text
            == (old / "scope.json").read_text()
        )
        assert [c.name for c in model.clients() if not c.exclusions_acknowledged] == ["b"]
        assert verify_file(old / "purged.zip", key).checks
        bundle = purged.download_evidence(tmp_path / "b.zip")
        log = server.service.export_log(tmp_path / "log.jsonl")
        verify_file(bundle, key, kept=[old / "open.json"], log=log)
        with refused(409, "forgotten-records"):
            model.upload_dataset("a", *tracer.data_of([1]), ["patient-001"])

        waiting.promote(override_reason="agreed")
        waiting.purge()
        bundle, head = (
            waiting.download_evidence(tmp_path / "b.zip"),
            model.download_head(tmp_path / "w"),
        )
        verify_file(bundle, key, checkpoint=head, scope=old / "scope.json")
        assert [c.id for c in model.checkpoints() if not c.purged] == [model.head]
        assert not any(
            b"Mr Ek" in p.read_bytes() for p in (tmp_path / "home").rglob("*") if p.is_file()
        )

        # That result called itself exact. Nothing records what it saw, so it is no clean start.
        again = server.finish(model, client="b", ids=[2], method="retrain")
        assert [step["step"] for step in again.report()["steps"]] == ["retrain"]
        marks = tracer.marks_in(model.read_checkpoint(again.info.checkpoint_id))
        assert marks == set(tracer.EVERY_RECORD) - {1, tracer.RECORDS["b"][2]}
