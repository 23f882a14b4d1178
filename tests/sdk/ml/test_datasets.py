import struct

import pytest
import torch
from PIL import Image

from fedforget import FedforgetError
from fedforget.ml import datasets


def test_a_folder_of_images_of_any_size_and_mode(tmp_path):
    for name, mode in {"cat": "RGB", "dog": "L"}.items():
        (tmp_path / name).mkdir()
        for index in range(10):
            Image.new(mode, (20 + index, 40), index * 20).save(tmp_path / name / f"{index}.PNG")
    data = datasets.load(str(tmp_path), tmp_path)
    assert (data.classes, data.train.inputs.shape, len(data.test)) == (
        ["cat", "dog"],
        (14, 3, 32, 32),
        6,
    )


def test_mnist_is_read_through_torchvision_and_standardised(tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        pixels = torch.randint(256, (4, 28, 28), dtype=torch.uint8).numpy().tobytes()
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 4, 28, 28) + pixels
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i4B", 2049, 4, 0, 1, 2, 3))
    inputs = datasets.load("mnist", tmp_path).train.inputs
    assert inputs.shape == (4, 1, 28, 28)
    assert torch.std_mean(inputs) == pytest.approx((1, 0), abs=1e-4)


def test_an_unknown_name_lists_the_known_ones(tmp_path):
    with pytest.raises(FedforgetError, match="fashion-mnist"):
        datasets.load("imagenet", tmp_path)
