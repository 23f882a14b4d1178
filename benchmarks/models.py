"""The benchmarks' own models and augmentation, given to fedforget as an operator's are."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

RESNET, ENCODER = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = 8
ALLOWED = [
    f"benchmarks.models:{name}"
    for name in (
        *("convnet", "narrow_convnet", "grey_convnet", "tuned_resnet", "frozen_resnet"),
        *("AdaptedEncoder", "risk_model", "crop_and_flip"),
    )
]


def _convnet(channels: int, widths: list[int], pools: tuple[int, ...]) -> nn.Module:
    layers: list[nn.Module] = []
    for depth, width in enumerate(widths):
        layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False)]
        layers += [nn.MaxPool2d(2)] if depth in pools else []
        layers += [nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def convnet() -> nn.Module:
    return _convnet(3, [24, 48, 48, 96, 96], pools=(0, 1, 3))


def narrow_convnet() -> nn.Module:
    return _convnet(3, [16, 32, 64], pools=(0, 1))


def grey_convnet() -> nn.Module:
    return _convnet(1, [16, 32, 64], pools=(0, 1, 2))


def _folder_of(model: str) -> Path:
    """`BENCHMARK_MODELS` may name a folder that holds it, for a machine with no network."""
    if (folder := Path(os.environ.get("BENCHMARK_MODELS", ""), model)).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.safetensors", "*.json", "*.txt"]))


def tuned_resnet() -> nn.Module:
    from safetensors.torch import load_file
    from torchvision.models import resnet18

    net = resnet18()
    net.load_state_dict(load_file(_folder_of(RESNET) / "model.safetensors"))
    net.fc = nn.Linear(net.fc.in_features, 10)
    return net


class FrozenBackbone(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.head, net.fc = net.fc, nn.Identity()
        self.backbone = net.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone.eval()(images))


def frozen_resnet() -> nn.Module:
    return FrozenBackbone(tuned_resnet())


class AdaptedEncoder(nn.Module):
    def __init__(self) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from transformers import AutoModel

        super().__init__()
        base = AutoModel.from_pretrained(_folder_of(ENCODER), add_pooling_layer=False).float()
        adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
        self.encoder = inject_adapter_in_model(adapters, base)
        self.head = nn.Linear(base.config.hidden_size, TOPICS)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != 0
        mask[:, 0] = True
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def tokens_of(texts: list[str], length: int) -> Tensor:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_folder_of(ENCODER))
    options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    return tokenizer(texts, max_length=length, **options)["input_ids"]


def risk_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
    )


def crop_and_flip(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each image is moved by up to an eighth of its side, and half of them are mirrored."""
    count, _, side, _ = images.shape
    reach, device = side // 8, images.device
    steps = torch.arange(side, device=device)
    shifts = torch.randint(2 * reach + 1, (2, count, 1), device=device)
    is_mirrored = torch.rand(count, 1, device=device) < 0.5
    rows, columns = shifts[0] + steps, shifts[1] + steps.flip(0).where(is_mirrored, steps)
    padded = nn.functional.pad(images, (reach,) * 4).permute(0, 2, 3, 1)
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2), labels
