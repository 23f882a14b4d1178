import argparse
import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fedforget import FedforgetError
from fedforget.checkpoints.converting import convert
from fedforget.checkpoints.reading import read_weights
from fedforget.cli import files
from fedforget.ml.models.weights import for_saving
from tests.support import networks


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def arrays(state):
    return [tensor.numpy() for tensor in state.values()]


def lightning(state):
    moments = [{"state": {0: torch.ones(3)}}]
    return {
        "state_dict": prefixed(state, "model."),
        "pytorch-lightning_version": "2.5",
        "optimizer_states": moments,
    }


FORMS = {
    "plain.pt": lambda state: state,
    "parallel.PTH": lambda state: prefixed(state, "module."),
    "compiled.bin": lambda state: prefixed(state, "module._orig_mod."),
    "lightning.ckpt": lightning,
    "trainer.pth.tar": lambda state: {
        "model_state_dict": state,
        "args": argparse.Namespace(lr=1),
        "best": np.float64(3),
    },
    "nvflare.pt": lambda state: {
        "model": dict(zip(state, arrays(state), strict=True)),
        "meta_props": {},
    },
}


@pytest.fixture
def state():
    return dict(networks.tied().state_dict())


@pytest.mark.parametrize("name", FORMS)
def test_each_form_converts_to_plain_keys_and_back(state, name, tmp_path):
    original, plain, back = (
        tmp_path / name,
        tmp_path / "plain.safetensors",
        tmp_path / f"new-{name}",
    )
    torch.save(FORMS[name](state), original)

    convert(original, plain)
    torch.testing.assert_close(load_file(plain), state)
    save_file(for_saving(changed := networks.tied().state_dict()), plain)
    convert(plain, back, like=original)

    torch.testing.assert_close(read_weights(back), dict(changed))
    saved = torch.load(back, weights_only=False)
    assert saved.keys() == FORMS[name](state).keys() - {"optimizer_states"}


def test_numbered_arrays_go_by_number_and_take_the_models_types(state, tmp_path):
    assert len(state) > 10  # or text order would be right too
    flower, reference, out = tmp_path / "f.npz", tmp_path / "like.pt", tmp_path / "out.safetensors"
    np.savez(flower, *(array.astype("float64") for array in arrays(state)))
    torch.save(state, reference)

    with pytest.raises(FedforgetError, match="--like"):
        convert(flower, out)
    convert(flower, out, like=reference)
    torch.testing.assert_close(load_file(out), state)
    convert(out, flower)
    torch.testing.assert_close(read_weights(flower, list(state)), state)
    save_file(for_saving(state), out)
    with pytest.raises(FedforgetError, match="order"):
        convert(flower, tmp_path / "again.safetensors", like=out)


def test_a_pickle_that_would_run_code_is_refused_unrun(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": Payload()}, tmp_path / "bad.pt")
    with pytest.raises(FedforgetError, match="could run code"):
        read_weights(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()


def test_two_models_in_one_file_are_ambiguous(state):
    with pytest.raises(FedforgetError, match="student"):
        read_weights(prefixed(state, "student.") | prefixed(state, "teacher."), list(state))
    with pytest.raises(FedforgetError, match="each of"):
        read_weights({"model": state, "state_dict": state})


def test_sdk_calls_take_files_and_arrays(tiny, tmp_path):
    state = tiny.updates("a")["a"][0]
    in_order = {name: state[name] for name in tiny.net.state_dict()}
    torch.save({"model": prefixed(state, "net.")}, tmp_path / "a.pt")
    tiny.model.record_round(1, {"a": (tmp_path / "a.pt", 1), "b": (arrays(in_order), 1)})
    torch.testing.assert_close(tiny.head(), state)


def test_numpys_bfloat16_arrays_are_read():
    array = np.array([1.5, -3e20], ml_dtypes.bfloat16)
    assert read_weights({"w": array})["w"].equal(torch.tensor([1.5, -3e20], dtype=torch.bfloat16))


OLD = 1234.5  # stands for whatever the old checkpoint learned


def old(*shape):
    return torch.full(shape, OLD)


class LitEma(torch.nn.Module):
    """Keeps its buffers as latent-diffusion's class of this name does."""

    def __init__(self, model):
        super().__init__()
        self.register_buffer("decay", torch.tensor([0.99, OLD])[0])  # a view
        self.register_buffer("num_updates", torch.tensor(7))
        for name, weight in model.named_parameters():
            self.register_buffer(name.replace(".", ""), weight.detach().clone())


def convert_like(content, state, folder, capsys):
    """Gives the new file's content and what the command said, having found nothing old in it."""
    clean, like, out = folder / "clean.safetensors", folder / "last.ckpt", folder / "clean.ckpt"
    save_file(for_saving(state), clean)
    torch.save(content, like)
    files.convert(clean, out, like, as_json=True)
    traces = [np.array(OLD, kind).tobytes() for kind in ("<f4", ">f8")]  # a tensor's, a pickle's
    assert any(trace in like.read_bytes() for trace in traces)
    assert not any(trace in out.read_bytes() for trace in traces)
    return torch.load(out, weights_only=False), json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("average", [LitEma, torch.optim.swa_utils.AveragedModel])
def test_an_average_in_the_state_dict_starts_again_from_the_new_weights(average, tmp_path, capsys):
    def module(net):
        return torch.nn.ModuleDict({"model": net, "model_ema": average(net)})

    before, after = networks.tied(), networks.tied()
    for weight in before.parameters():
        weight.data.fill_(OLD)
    content = {"state_dict": module(before).state_dict(), "pytorch-lightning_version": "2.5"}

    new, said = convert_like(content, after.state_dict(), tmp_path, capsys)

    torch.testing.assert_close(new["state_dict"], dict(module(after).state_dict()))
    assert (said["restarted"], said["dropped"]) == (["model_ema"], [])


def test_nothing_learned_passes_from_anywhere_in_the_like_file(state, tmp_path, capsys):
    learned = {name: old(*tensor.shape).to(tensor.dtype) for name, tensor in state.items()}
    content = {
        "state_dict": prefixed(learned, "net.") | {"temperature": old(), "ema.other": old(2)},
        "ema": {"decay": 0.9, "shadow": learned},
        "args": argparse.Namespace(lr=0.1, prior=old(3), inner=argparse.Namespace(mean=old(2))),
        "hyper_parameters": {"betas": (0.9, 0.99), "class_weights": old(3).numpy()},
        "optimizer": {"state": {0: {"step": 3, "exp_avg": old(3)}}, "param_groups": []},
        "history": [argparse.Namespace(best=old(3))],
        "centroids": old(5, 5).tolist(),
        "blob": old(3).numpy().tobytes(),
        "epoch": 4,
    }

    new, said = convert_like(content, state, tmp_path, capsys)

    torch.testing.assert_close(new.pop("state_dict"), prefixed(state, "net."))
    torch.testing.assert_close(new.pop("ema"), {"decay": 0.9, "shadow": state})
    assert new == {
        "args": argparse.Namespace(lr=0.1, inner=argparse.Namespace()),
        "hyper_parameters": {"betas": (0.9, 0.99)},
        "epoch": 4,
    }
    assert said["restarted"] == ["ema.shadow"]
    assert said["dropped"] == [
        *["temperature", "ema.other", "args.prior", "args.inner.mean"],
        *["hyper_parameters.class_weights", "optimizer", "history", "centroids", "blob"],
    ]


def test_a_layer_that_is_called_ema_is_part_of_the_model(tmp_path, capsys):
    state = {"fc.weight": torch.randn(2, 2), "ema.fc.weight": torch.randn(2, 2)}
    like = {f"net.{name}": old(2, 2) for name in state}
    new, _ = convert_like(like, state, tmp_path, capsys)
    torch.testing.assert_close(new, prefixed(state, "net."))


def test_extra_state_is_left_out_unless_it_is_a_tensor(state, tmp_path):
    kept = state | {"1._extra_state": torch.ones(2)}
    extra = {"_extra_state": {"calls": 3}, "0._extra_state": None}
    torch.save({"state_dict": kept | extra}, file := tmp_path / "model.pt")
    for source in (kept | extra, file):
        torch.testing.assert_close(read_weights(source, list(kept)), kept)
    assert convert(file, tmp_path / "plain.safetensors")[1].dropped == list(extra)
    assert convert(tmp_path / "plain.safetensors", file, like=file)[1].dropped == list(extra)


def test_weights_in_memory_are_not_copied():
    tensor, array = torch.ones(2, 3).T, np.arange(6.0).reshape(2, 3)
    weights = read_weights({"t": tensor, "a": array.T, "r": array[::-1]}, ["t", "a", "r", "absent"])
    assert weights["t"] is tensor
    assert weights["a"].data_ptr() == array.ctypes.data
    assert weights["r"].tolist() == array[::-1].tolist()
