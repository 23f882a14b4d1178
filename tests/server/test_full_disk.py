import shutil
import subprocess

import pytest

from fedforget_server.core.problems import FullError
from fedforget_server.core.storage.reserve import Reserve
from tests.support.checks import refused
from tests.support.federation import Tiny
from tests.support.processes import Server, wait_until


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "home").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk, leaving=0):
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - leaving))


def test_on_a_full_disk_downloads_and_purges_work_and_the_service_says_so(disk, tmp_path):
    with Server(tmp_path, broker_url="memory://localhost") as server:
        tiny = Tiny(server.service)
        for _ in range(3):
            tiny.train("a", "b", "c")
        request = server.finish(tiny.model, clients=["a"])
        request.promote(override_reason="for the test")
        with server.backend.database.engine.connect() as connection:
            # So that the next write has to grow a file.
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        fill(disk)

        assert (answer := server.http.get("/readyz")).status_code == 503
        assert "disk is full" in answer.text
        assert tiny.head()
        with refused(507, "disk-full"):  # though the reserve is free by now
            tiny.host("b")
        request.purge()

        assert server.http.get(f"/unlearn-requests/{request.id}/receipt").is_success
        assert server.http.get("/readyz").status_code == 200
        tiny.host("b")
        wait_until(lambda: shutil.disk_usage(disk).free < 4 * 2**20, 10)  # the reserve is back


def test_the_reserve_is_lent_for_as_long_as_it_is_needed_but_never_to_an_upload(disk):
    reserve, megabyte = Reserve(disk, 8 * 2**20), 2**20
    reserve.hold()
    fill(disk, leaving=2 * megabyte)
    with reserve.lent():
        reserve.hold()
        assert shutil.disk_usage(disk).free == 10 * megabyte
        with pytest.raises(FullError):
            reserve.require_room(3 * megabyte)
    reserve.hold()
    assert shutil.disk_usage(disk).free == 2 * megabyte
