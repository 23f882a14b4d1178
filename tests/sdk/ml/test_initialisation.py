import pytest
import torch
from torch import nn

from fedforget.ml.models.initialisation import build_afresh, fixed_tensors, is_plainly_data_free
from fedforget.ml.models.records import seeded

DATA = torch.randn(10, 64, generator=seeded(0))


@pytest.mark.parametrize(
    ("tensor", "is_free"),
    [
        (torch.zeros(3, 4), True),
        (torch.full((5,), 0.25), True),
        (torch.arange(9).view(1, 9), True),
        (torch.ones(1, 1, 6, 6).tril(), True),
        (torch.full((6, 6), -torch.inf).triu(1), True),
        (torch.eye(5).bool(), True),
        (DATA.mean(0), False),
        (DATA.mean(), False),
        ((DATA > 0).float(), False),  # records of yes and no are not a mask
        (torch.tensor([412, 37, 90]), False),
    ],
)
def test_what_is_plainly_free_of_data(tensor, is_free):
    assert is_plainly_data_free(tensor) == is_free


class Loaded(nn.Module):
    def __init__(self):
        super().__init__()
        self.trained, self.noisy, self.frozen = (nn.Linear(64, 10) for _ in range(3))
        self.trained.weight.data = DATA.clone()
        self.noisy.weight.data = DATA + 0.1 * torch.randn_like(DATA)
        self.frozen.requires_grad_(False)
        self.norm = nn.BatchNorm1d(64)
        self.norm.running_mean += DATA.mean(0)
        self.prototypes, self.token = nn.Parameter(DATA.clone()), nn.Parameter(torch.randn(64))
        self.register_buffer("mean", DATA.mean(0))

    def forward(self, inputs):
        return self.trained(self.norm(inputs))


def test_what_a_factory_loads_is_drawn_again_or_named():
    module = Loaded()
    names = list(module.state_dict())
    weights, unreplaced = build_afresh(Loaded, 0, names)

    assert sorted(unreplaced) == ["mean", "prototypes"]
    assert not weights["norm.running_mean"].any()
    for layer in ("trained.weight", "noisy.weight"):
        assert abs(torch.stack([weights[layer].flatten(), DATA.flatten()]).corrcoef()[0, 1]) < 0.2
    assert sorted(fixed_tensors(module, lambda: module(DATA), names)) == [
        "frozen.bias",
        "frozen.weight",
        "mean",
    ]
