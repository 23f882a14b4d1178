"""What the machine can do, and its random numbers."""

import contextlib
import zlib
from collections.abc import Iterator

import torch


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def is_spoiled(device: torch.device) -> bool:
    """After a fault on the device, every CUDA call in the process fails. Only a restart helps."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def has_fast_bfloat16(device: torch.device) -> bool:
    """In hardware: where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def derive_seed(seed: int, *purpose: object) -> int:
    """A seed for one use, the same on every machine."""
    return zlib.crc32(repr((seed, *purpose)).encode())


@contextlib.contextmanager
def global_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed what takes no generator (dropout, initialisers), and restore the caller's state."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        # `torch.manual_seed` also seeds absent devices, and takes a stack trace for each.
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield
