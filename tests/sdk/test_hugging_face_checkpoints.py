"""The keys here are those that peft 0.22 and transformers 5.27 write."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from fedforget import FedforgetError
from fedforget.checkpoints.converting import convert
from fedforget.checkpoints.reading import read_weights
from tests.support.hugging_face import save_shards

PEFT = "base_model.model."
SAVED_AS = {
    "q.lora_A.{}.weight": "q.lora_A.weight",
    "q.lora_B.{}.weight": "q.lora_B.weight",
    "q.lora_magnitude_vector.{}.weight": "q.lora_magnitude_vector",
    "embed.lora_embedding_A.{}": "embed.lora_embedding_A",
    "k.ia3_l.{}": "k.ia3_l",
    "head.modules_to_save.{}.dense.weight": "head.dense.weight",
}
BASE = ["q.base_layer.weight", "head.original_module.dense.weight"]


def random_state(names):
    return {name: torch.randn(2, 3) for name in names}


def peft_model(adapter="default", prefix=PEFT):
    """The model's state dict, the adapter's part of it, and that part as PEFT saves it."""
    trained = random_state(prefix + name.format(adapter) for name in SAVED_AS)
    saved = dict(zip((PEFT + key for key in SAVED_AS.values()), trained.values(), strict=True))
    return random_state(prefix + name for name in BASE) | trained, trained, saved


def save_adapter(saved, folder):
    folder.mkdir(parents=True)
    save_file(saved, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 2}')
    torch.save({"state": torch.ones(1)}, folder / "optimizer.pt")
    return folder


@pytest.mark.parametrize("prefix", [PEFT, "", f"net.{PEFT}"])
@pytest.mark.parametrize("adapter", ["default", "site"])
def test_an_adapter_gets_the_models_names(adapter, prefix, tmp_path):
    state, trained, saved = peft_model(adapter, prefix)
    save_adapter(saved, tmp_path / "out" / adapter.removeprefix("default"))
    for source in (saved, tmp_path / "out", trained):
        torch.testing.assert_close(read_weights(source, list(state)), trained)
    torch.testing.assert_close(read_weights(state, list(trained)), state)


def test_a_saved_adapter_is_not_given_to_one_of_two():
    state, _, saved = peft_model()
    both = state | peft_model("other")[0]
    with pytest.raises(FedforgetError, match="several adapters"):
        read_weights(saved, list(both))
    torch.testing.assert_close(read_weights(both, list(both)), both)


def test_an_adapter_converts_to_the_models_names_and_a_result_to_an_adapter(tmp_path):
    state, trained, saved = peft_model()
    old = save_adapter(saved, tmp_path / "old")
    torch.save(state, full := tmp_path / "full.pt")
    for out in (tmp_path / "named.safetensors", tmp_path / "named.pt"):
        convert(old, out, like=full)
        torch.testing.assert_close(read_weights(out), trained)

    result, _, expected = peft_model()
    save_file(result, clean := tmp_path / "clean.safetensors")
    convert(clean, new := tmp_path / "new", like=old)

    torch.testing.assert_close(load_file(new / "adapter_model.safetensors"), expected)
    assert {path.stem for path in new.iterdir()} == {"adapter_config", "adapter_model"}
    with pytest.raises(FedforgetError, match="not empty"):
        convert(clean, old, like=old)
    save_file(result | random_state([f"{PEFT}v.lora_A.default.weight"]), clean)
    with pytest.raises(FedforgetError, match=r"no place for .*v\.lora_A"):
        convert(clean, tmp_path / "newer", like=old)


@pytest.mark.parametrize("form", [("model", ".safetensors"), ("pytorch_model", ".bin")])
def test_shards_are_read_from_their_folder_or_index(form, tmp_path):
    index = save_shards(state := random_state("abc"), tmp_path, *form)
    torch.testing.assert_close(read_weights(tmp_path), state)
    torch.testing.assert_close(read_weights(index, list(state)), state)


def test_a_tied_tensor_is_saved_once_and_comes_back_under_both_names(tmp_path):
    state = random_state(["embed.weight", "fc.weight"])
    save_shards(state, old := tmp_path / "old")
    (old / "config.json").write_text("{}")
    torch.save(tied := state | {"head.weight": state["embed.weight"]}, full := tmp_path / "full.pt")

    torch.testing.assert_close(convert(old, tmp_path / "out.pt", like=full)[0], tied)
    convert(full, tmp_path / "new", like=old)
    torch.testing.assert_close(load_file(tmp_path / "new/model.safetensors"), state)


def test_part_of_a_checkpoint_is_never_taken_for_the_whole(tmp_path):
    index = save_shards(random_state("abc"), tmp_path)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    with pytest.raises(FedforgetError, match="only one shard"):
        read_weights(first)
    save_file(random_state("x"), second)
    with pytest.raises(FedforgetError, match='disagree on "b", "x"'):
        read_weights(index)
    second.rename(tmp_path / "model.safetensors")
    with pytest.raises(FedforgetError, match=second.name):
        read_weights(index)
    with pytest.raises(FedforgetError, match="each of"):
        read_weights(tmp_path)


def test_an_index_reads_only_its_own_folder_and_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    index = save_shards(random_state("ab"), tmp_path, suffix=".bin")
    torch.save({"a": Payload()}, tmp_path / "model-00001-of-00002.bin")
    with pytest.raises(FedforgetError, match="could run code"):
        read_weights(index)
    assert not (tmp_path / "ran").exists()
    index.write_text(json.dumps({"weight_map": {"a": "../other.bin"}}))
    with pytest.raises(FedforgetError, match="outside its folder"):
        read_weights(index)
