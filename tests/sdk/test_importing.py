import json

import pytest
import torch

from fedforget import FedforgetError
from fedforget.importing import import_rounds
from tests.support.federation import unique_name


def save_rounds(federation, folder, deltas=False):
    base = federation.start
    for number, (updates, result) in enumerate(federation.rounds):
        (here := folder / f"Iteration_{number}").mkdir()
        for client, (weights, _) in updates.items():
            torch.save(
                {k: w - base[k] if deltas else w for k, w in weights.items()},
                here / f"{client}.pth",
            )
        base = result
    examples = {client: count for client, (_, count) in updates.items()}
    (folder / "examples.json").write_text(json.dumps(examples), "utf-8-sig")


@pytest.mark.parametrize("deltas", [False, True])
def test_an_interrupted_import_resumes_and_rebuilds_the_model(server, federation, deltas, tmp_path):
    save_rounds(federation, tmp_path, deltas)
    model, damaged = federation.register(server.service), tmp_path / "Iteration_10/lyon.pth"
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:100])

    with pytest.raises(FedforgetError, match=r"lyon\.pth"):
        import_rounds(model, tmp_path, deltas=deltas)
    damaged.write_bytes(whole)
    assert import_rounds(server.service.model(model.name), tmp_path, deltas=deltas) == 2
    torch.testing.assert_close(model.read_checkpoint(model.refresh().head), federation.original)


def test_a_folder_with_something_missing_stores_nothing(server, federation, tmp_path):
    save_rounds(federation, tmp_path)
    model = federation.register(server.service)
    (tmp_path / "examples.json").unlink()
    with pytest.raises(FedforgetError, match="--equal-weights"):
        import_rounds(model, tmp_path)
    (tmp_path / "Iteration_3").rename(tmp_path / "lost")
    with pytest.raises(FedforgetError, match='lacks round "3"'):
        import_rounds(model, tmp_path, equal_weights=True)
    assert model.rounds() == []


def test_registering_and_importing_from_the_command_line(server, federation, tmp_path):
    save_rounds(federation, tmp_path)
    torch.save(federation.start, tmp_path / "initial.pth")
    name, shape = (
        unique_name(),
        ["--architecture", "mlp", "--input-shape", "1,8,8", "--classes", 10],
    )

    done = server.cli("register", name, tmp_path / "initial.pth", *shape, "--training", "lr=0.03")
    assert done.returncode == 0, done.stderr
    assert json.loads(server.cli("import", name, tmp_path, "--json").stdout)["imported"] == 12
    assert server.service.model(name).info.spec.training.lr == 0.03
