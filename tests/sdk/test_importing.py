import json

import pytest
import torch
from safetensors.torch import save_file

from fedforget import FedforgetError
from fedforget.importing import import_rounds
from fedforget.ml.models.weights import for_saving
from tests.support.federation import unique_name
from tests.support.hugging_face import save_shards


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


def test_a_client_may_be_a_folder_or_an_index_of_shards(tiny, tmp_path):
    states = {name: update[0] for name, update in tiny.updates("a", "b.eu", "c").items()}
    (here := tmp_path / "round-1").mkdir()
    save_shards(states["a"], here / "a")
    save_shards(states["b.eu"], here, "b.eu", ".bin")
    (here / "c").mkdir()
    save_file(for_saving(states["c"]), here / "c/model.safetensors")
    (here / "logs").mkdir()
    (here / "Examples.JSON").write_text('{"a": 1, "b.eu": 1, "c": 1}', "utf-16")

    assert import_rounds(tiny.model, tmp_path) == 1

    assert tiny.model.rounds()[0].clients == ["a", "b.eu", "c"]
    name = next(name for name, _ in tiny.net.named_parameters())
    torch.testing.assert_close(tiny.head()[name], sum(s[name] for s in states.values()) / 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "empty"), ('{"a": 1, "a": 2}', '"a" more than once'), ('{"a": null}', "a: .*number")],
)
def test_unclear_numbers_of_examples_are_refused(tiny, tmp_path, text, cause):
    (tmp_path / "round-1").mkdir()
    torch.save(tiny.net.state_dict(), tmp_path / "round-1/a.pt")
    (tmp_path / "examples.json").write_text(text)
    with pytest.raises(FedforgetError, match=cause):
        import_rounds(tiny.model, tmp_path)
