import sys
from pathlib import Path

import pytest
import torch

from fedforget.agent import SiteAgent
from fedforget.cli.site import site
from fedforget.client.tensors import encode_records

MODULE = """
import torch
def load(): return [(torch.zeros(4), 0)]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it makes files with these very names")
@pytest.mark.parametrize(
    "data", [r"C:\data\x.safetensors", "C:x.safetensors", "12:30.st", "a:b", "clinic_data:load"]
)
def test_a_path_with_a_colon_is_not_taken_for_a_function(
    server, tiny, data, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    if data == "clinic_data:load":
        Path("clinic_data.py").write_text(MODULE)
    else:
        Path(data).write_bytes(encode_records(torch.zeros(1, 4), torch.zeros(1), None))
    token = server.service.create_token("site", models=[tiny.name], client="oslo").token
    monkeypatch.setenv("FEDFORGET_URL", server.url)
    monkeypatch.setenv("FEDFORGET_TOKEN", token)
    monkeypatch.setattr(SiteAgent, "run", SiteAgent.work_once)  # or it would never return

    site(data)

    assert 'Serving client "oslo"' in capsys.readouterr().out


def test_a_missing_windows_path_is_reported_as_a_missing_file():
    with pytest.raises(FileNotFoundError):
        site(r"C:\no-such-folder\x.safetensors")
