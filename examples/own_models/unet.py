"""A U-Net that finds an organ and a lesion in made-up scans. Then a hospital leaves."""

from functools import partial

import fedavg
import torch
from torch import nn

import fedforget

ROUNDS, SIDE = 15, 32


def scans(count, contrast, seed):
    random = torch.Generator().manual_seed(seed)
    places = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, SIDE)] * 2, indexing="ij"))

    def blob(radius):
        centre = 0.25 + 0.5 * torch.rand(count, 2, 1, 1, generator=random)
        radii = radius * (0.7 + 0.6 * torch.rand(count, 2, 1, 1, generator=random))
        return ((places - centre) / radii).square().sum(1) < 1

    masks = blob(0.25).long().masked_fill(blob(0.1), 2)
    shades = torch.tensor([0.0, 1.0, -0.8])[masks][:, None] * contrast
    return shades + 0.7 * torch.randn(shades.shape, generator=random), masks


SITES = {
    name: scans(120, contrast, seed)
    for seed, (name, contrast) in enumerate(
        {"oslo": 1, "turin": 0.8, "lyon": 1.2, "graz": 1}.items()
    )
}
HOLDOUT, TEST = scans(200, 1, 10), scans(500, 1, 11)


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom = block(1, 8), nn.Sequential(block(8, 16), block(16, 16))
        self.up, self.out = block(24, 8), nn.Conv2d(8, 3, 1)

    def forward(self, images):
        fine = self.down(images)
        coarse = self.bottom(nn.functional.max_pool2d(fine, 2))
        return self.out(self.up(torch.cat([fine, nn.Upsample(scale_factor=2)(coarse)], 1)))


make_net = UNet


def flip(images, masks):
    return (images.flip(-1), masks.flip(-1)) if torch.rand(()) < 0.5 else (images, masks)


def train_round(net, sites):
    sites = {name: flip(*records) for name, records in sites.items()}
    return fedavg.train_round(
        net, sites, nn.CrossEntropyLoss(), partial(torch.optim.Adam, lr=0.01), 8
    )


def main(name="scans"):
    net = make_net()
    recipe = {"optimizer": "adam", "lr": 0.01, "batch_size": 8, "augment": "unet:flip"}
    declared = {"task": "segmentation", "input_shape": (1, SIDE, SIDE), "training": recipe}
    model = fedforget.connect().register_model(name, net, architecture="unet:make_net", **declared)
    for number in range(1, ROUNDS + 1):
        model.record_round(number, train_round(net, SITES))
    for site, (images, masks) in SITES.items():
        model.upload_dataset(site, images, masks)
    model.upload_holdout(*HOLDOUT)
    return model.forget(clients=["oslo"]).wait()


if __name__ == "__main__":
    request = main()
    print(request.verdict, "-", request.info.summary)
