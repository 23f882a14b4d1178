import json

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from fedforget_server import openapi
from fedforget_server.core.database import Table
from tests.support.processes import ROOT


def test_the_openapi_file_is_current():
    saved = json.loads((ROOT / "openapi" / "openapi.json").read_text())
    assert saved == json.loads(openapi.document()), "run `make openapi`"


def test_the_migrations_build_the_tables_that_the_code_describes(either):
    with either.backend.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Table.metadata) == []


def test_health_and_metrics(either):
    assert either.http.get("/readyz").text == "ok"
    assert "# TYPE fedforget_jobs gauge" in either.http.get("/metrics").text
