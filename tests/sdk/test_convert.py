import argparse

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fedforget import FedforgetError
from fedforget.checkpoints.converting import convert
from fedforget.checkpoints.reading import read_weights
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
