"""Postgres, Redis and MinIO, started for the tests on this machine's loopback."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
import psycopg

from tests.support.checks import need
from tests.support.processes import Process, free_port, wait_until


def lock_waiters(backend):
    """How many transactions of this database wait for an advisory lock."""
    with backend.database.engine.connect() as connection:
        return connection.exec_driver_sql(
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE datname = current_database() AND wait_event = 'advisory'"
        ).scalar()


class Stack(contextlib.AbstractContextManager):
    def __init__(self):
        need("initdb", "postgres", "redis-server", "minio")
        self.folder = Path(tempfile.mkdtemp(prefix="fedforget-stack-"))
        self.folder.chmod(0o755)
        self.ports = {name: free_port() for name in ("postgres", "redis", "minio")}
        self.secret, self.redis_databases = secrets.token_hex(8), iter(range(16))
        self.postgres, self.redis, self.minio = self._postgres(), self._redis(), self._minio()

    def _postgres(self):
        data = self.folder / "postgres"
        data.mkdir()
        owner = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if owner:
            shutil.chown(data, **owner)
        initdb = ["initdb", "-D", data, "-U", "fedforget", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(initdb, check=True, capture_output=True, cwd=data, **owner)
        command = [
            "postgres",
            "-D",
            data,
            "-h",
            "127.0.0.1",
            "-p",
            self.ports["postgres"],
            "-k",
            "",
        ]
        return Process(command, self.folder / "postgres.log", "ready to accept", cwd=data, **owner)

    def _redis(self):
        command = [
            "redis-server",
            "--bind",
            "127.0.0.1",
            "--port",
            self.ports["redis"],
            "--save",
            "",
        ]
        return Process(command, self.folder / "redis.log", "Ready to accept", cwd=self.folder)

    def _minio(self):
        address = f"127.0.0.1:{self.ports['minio']}"
        settings = {"ROOT_USER": "fedforget", "ROOT_PASSWORD": self.secret}
        settings |= {"UPDATE": "off", "BROWSER": "off"}
        process = Process(
            ["minio", "server", self.folder / "minio", "--address", address],
            self.folder / "minio.log",
            "API: ",
            env=os.environ | {f"MINIO_{name}": value for name, value in settings.items()},
        )
        wait_until(lambda: httpx.get(f"http://{address}/minio/health/ready").is_success)
        return process

    def fresh_settings(self):
        """An empty database, queue and bucket."""
        name, ports = f"test{secrets.token_hex(4)}", self.ports
        postgres = f"postgresql://fedforget@127.0.0.1:{ports['postgres']}"
        with psycopg.connect(f"{postgres}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return {
            "database_url": f"{postgres}/{name}",
            "broker_url": f"redis://127.0.0.1:{ports['redis']}/{next(self.redis_databases)}",
            "store_url": f"http://fedforget:{self.secret}@127.0.0.1:{ports['minio']}/{name}",
        }

    def __exit__(self, *_):
        self.postgres.stop(signal.SIGINT)
        self.redis.kill()
        self.minio.kill()
        shutil.rmtree(self.folder)
