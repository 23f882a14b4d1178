"""Files as other libraries write them, through convert, unlearning, download and back."""

import os
from pathlib import Path

import lightning
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models import resnet18

from fedforget.checkpoints.converting import convert
from tests.support import networks
from tests.support.federation import unique_name
from tests.support.processes import FACTORIES


class Lit(lightning.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.model = networks.tied()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def unlearn(server, net, file, folder, **registration):
    """Gives a file in the form of `file`."""
    convert(file, folder / "plain.safetensors")
    net.load_state_dict(load_file(folder / "plain.safetensors"), strict=True)
    model = server.service.register_model(unique_name(), net, **registration)
    changes = [{k: 0.01 * torch.randn_like(w) for k, w in net.named_parameters()} for _ in "ab"]
    model.record_round(1, {"a": (changes[0], 1), "b": (changes[1], 1)}, deltas=True)
    result = server.finish(model, clients=["a"], method="conda").download(
        folder / "out.safetensors"
    )
    back = folder / f"back{file.suffix}"
    convert(result, back, like=file)
    return back


TIED = {"architecture": FACTORIES[0], "input_shape": (1, 8, 8)}


@pytest.mark.parametrize("wrap", [lambda net: net, nn.DataParallel, torch.compile])
def test_torch(server, wrap, tmp_path):
    torch.save(wrap(networks.tied()).state_dict(), file := tmp_path / "model.pt")
    mine = wrap(networks.tied())
    mine.load_state_dict(
        torch.load(unlearn(server, networks.tied(), file, tmp_path, **TIED)), strict=True
    )
    assert any((weight == 0).any() for weight in mine.parameters() if weight.ndim == 2)


@pytest.mark.filterwarnings("ignore")
def test_lightning(server, tmp_path):
    trainer = lightning.Trainer(
        max_steps=1, logger=False, default_root_dir=tmp_path, accelerator="cpu"
    )
    trainer.fit(Lit(lr=0.02), DataLoader([(torch.randn(1, 8, 8), 0)] * 4, 4))
    trainer.save_checkpoint(file := tmp_path / "model.ckpt")

    back = unlearn(server, networks.tied(), file, tmp_path, **TIED)

    assert Lit.load_from_checkpoint(back, strict=True).hparams.lr == 0.02
    assert "optimizer_states" not in torch.load(back)


def test_timms_pretrained_resnet18(server, tmp_path):
    try:
        downloaded = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip("needs Hugging Face")
    registration = {"architecture": "torchvision/resnet18", "input_shape": (3, 64, 64)}
    net = resnet18().to(memory_format=torch.channels_last)
    back = unlearn(server, net, Path(downloaded), tmp_path, **registration)
    net.load_state_dict(load_file(back), strict=True)
    assert net.eval()(torch.randn(1, 3, 64, 64)).isfinite().all()
