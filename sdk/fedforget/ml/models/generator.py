"""FedCARE's data-free generator (Eq. 1-5): pseudo-samples that stand in for retained data."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedforget.ml.models.devices import global_seed
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.protocol.orders import GeneratorNorm, InputScale

LATENT = 32
WIDTHS = (32, 16, 8)
SEED_SIDE = 4
DEVIATIONS = 3.0  # how far from the mean input a sample can lie
BATCH = 64
LEARNING_RATE = 2e-3
TV_ATTENUATION = 0.05  # η
DIVERSITY_WEIGHT = 0.5
RECORDS_FOR_SCALE = 256


class PlanarGroupNorm(nn.GroupNorm):
    """With so few channels, torch's channels-last kernel is slower than copying out of it."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.contiguous())


class Generator(nn.Module):
    """Images grow through decoder blocks (Eq. 2). Any other input is made as a vector."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, shape: tuple[int, ...], num_classes: int, norm: GeneratorNorm) -> None:
        super().__init__()
        self.shape = shape
        self.is_image = len(shape) == 3
        self.embedding = nn.Embedding(num_classes, LATENT)
        self.decoder = self._image_decoder(norm) if self.is_image else self._vector_decoder(norm)
        per_channel = (shape[0], *[1] * (len(shape) - 1))
        self.register_buffer("mean", torch.zeros(per_channel))
        self.register_buffer("deviation", torch.ones(per_channel))

    def _image_decoder(self, norm: GeneratorNorm) -> nn.Module:
        channels, height, width = self.shape
        layers: list[nn.Module] = [
            nn.Linear(2 * LATENT, WIDTHS[0] * SEED_SIDE**2),
            nn.Unflatten(1, (WIDTHS[0], SEED_SIDE, SEED_SIDE)),
        ]
        for inputs, outputs, shrink in zip((WIDTHS[0], *WIDTHS), WIDTHS, (4, 2, 1), strict=False):
            layers += [
                nn.Upsample((math.ceil(height / shrink), math.ceil(width / shrink))),
                nn.Conv2d(inputs, outputs, 3, padding=1),
                PlanarGroupNorm(4, outputs) if norm == "group" else nn.BatchNorm2d(outputs),
                nn.LeakyReLU(0.2),
            ]
        return nn.Sequential(*layers, nn.Conv2d(WIDTHS[-1], channels, 3, padding=1))

    def _vector_decoder(self, norm: GeneratorNorm) -> nn.Module:
        return nn.Sequential(
            nn.Linear(2 * LATENT, 128),
            nn.GroupNorm(4, 128) if norm == "group" else nn.BatchNorm1d(128),
            nn.LeakyReLU(0.2),
            nn.Linear(128, math.prod(self.shape)),
            nn.Unflatten(1, self.shape),
        )

    def forward(self, latent: Tensor, labels: Tensor) -> Tensor:
        """Samples in [-1, 1]. `as_inputs` gives them the model's scale."""
        return torch.tanh(self.decoder(torch.cat([latent, self.embedding(labels)], 1)))

    def as_inputs(self, samples: Tensor) -> Tensor:
        return self.mean + DEVIATIONS * self.deviation * samples

    @torch.no_grad()
    def sample(self, labels: Tensor, random: torch.Generator) -> Tensor:
        latent = torch.randn(len(labels), LATENT, generator=random)
        return self.as_inputs(self(latent.to(self.mean.device), labels.to(self.mean.device)))


def total_variation(images: Tensor) -> Tensor:
    """Eq. 4, as a mean."""
    return images.diff(dim=-1).abs().mean() + images.diff(dim=-2).abs().mean()


def sameness(samples: Tensor, latent: Tensor, eps: float = 1e-5) -> Tensor:
    """Eq. 5: large when the batch's halves, which share their labels, come out alike."""
    apart = [torch.sub(*batch.chunk(2)).abs().mean() for batch in (samples, latent)]
    return 1 / (apart[0] / apart[1] + eps)


def scale_of(records: Records) -> InputScale:
    deviation, mean = torch.std_mean(records.inputs.float().transpose(0, 1).flatten(1), 1)
    return InputScale(mean.tolist(), deviation.tolist())


def load_generator(
    network: Network, weights: Mapping[str, Tensor], norm: GeneratorNorm
) -> Generator:
    generator = Generator(network.spec.input_shape, network.spec.num_classes, norm)
    generator.load_state_dict(weights)
    return generator.to(network.device).eval()


def train_generator(
    network: Network,
    weights: Mapping[str, Tensor],
    norm: GeneratorNorm,
    scale: InputScale,
    steps: int,
) -> Weights:
    """Invert the model (Eq. 3)."""
    spec, device = network.spec, network.device
    network.load(weights)
    pairs = min(BATCH, network.most_at_once) // 2
    with global_seed(0, device):  # one generator for a checkpoint, whichever request comes first
        generator = Generator(spec.input_shape, spec.num_classes, norm).to(device)
        for buffer, values in zip(
            (generator.mean, generator.deviation), (scale.mean, scale.deviation), strict=True
        ):
            buffer.copy_(torch.tensor(values).view_as(buffer))
        if network.is_accelerated:
            generator.to(memory_format=torch.channels_last)
        trained = list(generator.parameters())
        optimizer = torch.optim.Adam(trained, LEARNING_RATE, fused=True)
        tv_weight = None
        for _ in range(steps):
            labels = torch.randint(spec.num_classes, (pairs,), device=device).repeat(2)
            latent = torch.randn(2 * pairs, LATENT, device=device)
            with network.training_precision():
                samples = generator(latent, labels).float()
            fit = nn.functional.cross_entropy(network.forward(generator.as_inputs(samples)), labels)
            loss = fit + DIVERSITY_WEIGHT * sameness(samples, latent)
            if generator.is_image and min(spec.input_shape[1:]) > 1:
                roughness = total_variation(samples)
                if tv_weight is None:
                    tv_weight = TV_ATTENUATION * (fit / roughness).detach()
                loss = loss + tv_weight * roughness
            optimizer.zero_grad()
            torch.autograd.backward(loss, inputs=trained)
            optimizer.step()
    return dict(generator.state_dict())
